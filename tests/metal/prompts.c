/* The parity suite's prompts on the emulator, at the sizes that it has for the scalar back end. */
#include "check/check.h"
#include "emulated_device.h"

#include <stdio.h>
#include <stdlib.h>

enum { CORES = 40 };

int main(void) {
    Scope scope = scope_open();
    Check check = {.device = open_emulated_device(CORES), .group = "prompts", .lean = true};
    check.device->is_gpu = false; /* or the longest prompt would be eight times as long */
    check_prompts(&check);
    printf("%d cases, %d failed\n", check.cases, check.failed_cases);
    scope_close(scope);
    return check.failed_cases ? EXIT_MISMATCH : EXIT_SUCCESS;
}
