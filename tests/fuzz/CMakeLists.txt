# Only the argument handling guides the fuzzer. Tracing the kernels' loops would just slow it.
target_compile_options(df_core PRIVATE -fsanitize=fuzzer-no-link)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(fuzz ${sources})
target_link_libraries(fuzz PRIVATE deltafold_static m)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
set_target_properties(fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
