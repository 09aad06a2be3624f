/* A command's output: named facts and tables, printed as they come, as text or as one JSON object.
 */
#ifndef TOOLS_REPORT_H
#define TOOLS_REPORT_H

#include "deltafold.h"

enum { TEXT_COLUMN = -1 };

typedef struct Column {
    const char *key;
    const char *title; /* NULL: in JSON only */
    int width;
    int decimals; /* or TEXT_COLUMN */
} Column;

/* A NULL text or a NaN is a missing value. */
typedef union Cell {
    double number;
    const char *text;
} Cell;

/* Before report_open: Markdown in place of plain text. */
void report_in_markdown(void);
void report_open(const char *command, bool json);
void report_text(const char *key, const char *title, const char *text);
void report_number(const char *key, const char *title, double number, int decimals);
void report_flag(const char *key, const char *title, bool flag);
/* The table ends at the next fact or table. */
void report_table(const char *key, const Column *columns, int32_t count);
/* A table of names and summaries. */
void report_list(const char *key);
void report_row(const Cell *cells);
void report_close(void);

#endif
