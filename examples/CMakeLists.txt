add_executable(speculate speculate.c)
target_link_libraries(speculate PRIVATE deltafold)
add_test(NAME example.speculate COMMAND speculate)

# The README's C program, as it stands there.
set(readme ${PROJECT_SOURCE_DIR}/README.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${readme})
file(READ ${readme} text)
string(REGEX MATCH "```c\n([^`]*)```" block "${text}")
file(CONFIGURE OUTPUT readme.c CONTENT "${CMAKE_MATCH_1}" @ONLY)
add_executable(readme_example ${CMAKE_CURRENT_BINARY_DIR}/readme.c)
target_compile_options(readme_example PRIVATE -Wno-missing-field-initializers)
target_link_libraries(readme_example PRIVATE deltafold)
add_test(NAME example.readme COMMAND readme_example)
