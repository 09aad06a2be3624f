/* Each command returns the program's exit status. */
#ifndef TOOLS_COMMANDS_H
#define TOOLS_COMMANDS_H

#include "options.h"

int run_demo(const Options *options);
int run_check(const Options *options);
int run_bench(const Options *options);
int run_ab(const Options *options);
int run_info(const Options *options);

#endif
