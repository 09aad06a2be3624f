add_executable(speculate speculate.c)
target_link_libraries(speculate PRIVATE deltafold)
add_test(NAME example.speculate COMMAND speculate)
