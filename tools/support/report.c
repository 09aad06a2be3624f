#include "support/report.h"

#include <math.h>
#include <stdio.h>

enum { TITLE_WIDTH = 24 };

static struct {
    bool json, markdown;
    const Column *columns; /* of the open table */
    int32_t column_count, rows;
} report;

static void print_json_text(const char *text) {
    putchar('"');
    for (; *text; text++) {
        if (*text == '"' || *text == '\\' || (unsigned char)*text < ' ') {
            printf("\\u%04x", *text);
        } else {
            putchar(*text);
        }
    }
    putchar('"');
}

static void print_cell(const Column *column, Cell cell) {
    bool is_text = column->decimals == TEXT_COLUMN;
    int width = is_text ? -column->width : column->width;
    if (is_text ? !cell.text : !isfinite(cell.number)) {
        printf("%*s", report.json ? 0 : width, report.json ? "null" : "-");
    } else if (is_text && report.json) {
        print_json_text(cell.text);
    } else if (is_text) {
        printf("%*s", width, cell.text);
    } else if (report.json) {
        printf("%.10g", cell.number);
    } else {
        printf("%*.*f", width, column->decimals, cell.number);
    }
}

static void end_table(void) {
    if (report.columns && report.json) {
        fputs("\n  ]", stdout);
    }
    report.columns = NULL;
}

static void start_fact(const char *key, const char *title) {
    if (report.columns && !report.json) {
        putchar('\n');
    }
    end_table();
    if (report.json) {
        printf(",\n  \"%s\": ", key);
    } else if (report.markdown) {
        printf("- %s: ", title);
    } else {
        printf("%-*s", TITLE_WIDTH, title);
    }
}

static void end_line(void) {
    if (!report.json) {
        putchar('\n');
    }
    fflush(stdout);
}

static void print_separator(int32_t column) {
    fputs(report.markdown ? (column ? " | " : "| ") : (column ? "  " : ""), stdout);
}

static void end_row(void) {
    if (report.markdown) {
        fputs(" |", stdout);
    }
    end_line();
}

static void print_markdown_rule(void) {
    for (int32_t i = 0; i < report.column_count; i++) {
        if (report.columns[i].title) {
            print_separator(i);
            fputs(report.columns[i].decimals == TEXT_COLUMN ? "---" : "--:", stdout);
        }
    }
    end_row();
}

void report_in_markdown(void) { report.markdown = true; }

void report_open(const char *command, bool json) {
    report.json = json;
    if (json) {
        printf("{\n  \"command\": \"%s\"", command);
    }
    report_text("version", "deltafold", df_version());
}

void report_text(const char *key, const char *title, const char *text) {
    start_fact(key, title);
    print_cell(&(Column){.decimals = TEXT_COLUMN}, (Cell){.text = text});
    end_line();
}

void report_number(const char *key, const char *title, double number, int decimals) {
    start_fact(key, title);
    print_cell(&(Column){.decimals = decimals}, (Cell){number});
    end_line();
}

void report_flag(const char *key, const char *title, bool flag) {
    static const char *const words[2][2] = {{"NO", "yes"}, {"false", "true"}};
    start_fact(key, title);
    fputs(words[report.json][flag], stdout);
    end_line();
}

void report_table(const char *key, const Column *columns, int32_t count) {
    end_table();
    report.columns = columns;
    report.column_count = count;
    report.rows = 0;
    if (report.json) {
        printf(",\n  \"%s\": [", key);
        return;
    }
    putchar('\n');
    for (int32_t i = 0; i < count; i++) {
        int width = columns[i].decimals == TEXT_COLUMN ? -columns[i].width : columns[i].width;
        if (columns[i].title) {
            print_separator(i);
            printf("%*s", width, columns[i].title);
        }
    }
    end_row();
    if (report.markdown) {
        print_markdown_rule();
    }
}

void report_list(const char *key) {
    static const Column columns[] = {{"name", "name", 14, TEXT_COLUMN},
                                     {"summary", "summary", 0, TEXT_COLUMN}};
    report_table(key, columns, 2);
}

void report_row(const Cell *cells) {
    if (report.json) {
        fputs(report.rows ? ",\n    {" : "\n    {", stdout);
    }
    for (int32_t i = 0; i < report.column_count; i++) {
        const Column *column = &report.columns[i];
        if (report.json) {
            printf("%s\"%s\": ", i ? ", " : "", column->key);
        } else if (column->title) {
            print_separator(i);
        } else {
            continue;
        }
        print_cell(column, cells[i]);
    }
    if (report.json) {
        putchar('}');
    }
    report.rows++;
    end_row();
}

void report_close(void) {
    end_table();
    if (report.json) {
        puts("\n}");
    }
}
