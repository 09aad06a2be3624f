# Installs the build, moves the copy, and uses it as another project would.
cmake_minimum_required(VERSION 3.24)

function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output ERROR_VARIABLE errors
    RESULT_VARIABLE status OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${ARGN}: ${status}\n${output}\n${errors}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(expect what actual expected)
  if(NOT actual STREQUAL expected)
    message(FATAL_ERROR "${what}:\n  ${actual}\nshould be\n  ${expected}")
  endif()
endfunction()

set(prefix ${WORK}/moved)
set(libraries ${prefix}/${LIBDIR})
file(REMOVE_RECURSE ${WORK})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${WORK}/installed)
file(RENAME ${WORK}/installed ${prefix})
run(${prefix}/bin/deltafold info)

# Each library exports the header's functions and nothing else.
file(READ ${prefix}/include/deltafold.h header)
string(REGEX MATCHALL "\nDF_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE ".*[ *\n]" "")
list(SORT declared)
function(expect_only_the_api)
  run(${NM} --defined-only --extern-only --format=posix ${ARGN})
  string(REGEX MATCHALL "[^\n ]+ [A-Za-z] " exported "${output}")
  list(TRANSFORM exported REPLACE " .*" "")
  list(SORT exported)
  expect("The symbols of ${ARGN}" "${exported}" "${declared}")
endfunction()
expect_only_the_api(--dynamic ${libraries}/libdeltafold.so)
expect_only_the_api(${libraries}/libdeltafold.a)

# A CUDA build must load where there is neither a driver nor a toolkit.
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${libraries}/libdeltafold.so
  RESOLVED_DEPENDENCIES_VAR found UNRESOLVED_DEPENDENCIES_VAR missing)
list(FILTER found INCLUDE REGEX "/lib(cu|nv)[^/]*$")
expect("Libraries needed from CUDA, or missing" "${found}${missing}" "")

if(PKG_CONFIG)
  set(ENV{PKG_CONFIG_PATH} ${libraries}/pkgconfig)
  run(${PKG_CONFIG} --modversion deltafold)
  expect("pkg-config's version" "${output}" "${VERSION}")
else()
  message(STATUS "No pkg-config: only the CMake package is tested")
endif()
run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${WORK}/consumer
  -DCMAKE_PREFIX_PATH=${prefix} -DVERSION=${VERSION} -DPKG_CONFIG=${PKG_CONFIG})
run(${CMAKE_COMMAND} --build ${WORK}/consumer)

# The report counts the GPU kernels, which are lost if a linker drops their constructors.
run(${WORK}/consumer/bin/c_deltafold)
set(report "${output}")
if(NOT report MATCHES "^deltafold ${VERSION},")
  message(FATAL_ERROR "The library's version is not the package's ${VERSION}: ${report}")
endif()
file(GLOB programs ${WORK}/consumer/bin/*)
foreach(program ${programs})
  run(${program})
  expect("The report of ${program}" "${output}" "${report}")
  message(STATUS "${program}: ${output}")
endforeach()
