/* `deltafold check` on the emulator. It takes the same options, with --threads as the GPU's cores.
 */
#include "check/check.h"
#include "emulated_device.h"
#include "support/report.h"

#include <stdlib.h>

int main(int argc, char **argv) {
    const Options options = parse_options(argc, argv, FOR_CHECK);
    keep_freed_memory();
    Scope scope = scope_open();
    report_open("check", options.json);
    begin_group_table();
    const bool passed = run_groups_on(&options, open_emulated_device(options.threads));
    report_flag("passed", "passed", passed);
    report_close();
    scope_close(scope);
    return passed ? EXIT_SUCCESS : EXIT_MISMATCH;
}
