# For scripts that run ${COMMAND} as a user would.

# Expects this exit status, and a match for the pattern in stdout or, after a failure, in stderr.
function(expect status pattern)
  execute_process(COMMAND ${COMMAND} ${ARGN}
    RESULT_VARIABLE result OUTPUT_VARIABLE output ERROR_VARIABLE errors)
  set(text "${output}")
  if(NOT status EQUAL 0)
    set(text "${errors}")
  endif()
  if(NOT result STREQUAL status OR NOT text MATCHES "${pattern}")
    message(SEND_ERROR
      "deltafold ${ARGN}: expected ${status} and '${pattern}', got ${result}:\n${output}${errors}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

# Expects a match for the pattern at this path in the last output, which must be valid JSON.
function(expect_json pattern)
  string(JSON value GET "${output}" ${ARGN})
  if(NOT value MATCHES "${pattern}")
    message(SEND_ERROR "${ARGN} is '${value}', not '${pattern}', in:\n${output}")
  endif()
endfunction()
