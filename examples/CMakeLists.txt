# example(SOURCE OUTPUT [LAUNCHER...]): builds an example, and tests that it prints OUTPUT.
function(example source output)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE tutti)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  # CTest ignores the exit status of a test whose output it matches, so the shell prints it.
  add_test(NAME "examples: ${name}"
           COMMAND sh -c "\"$@\" && echo succeeded" sh ${ARGN} $<TARGET_FILE:${name}>)
  set_tests_properties("examples: ${name}" PROPERTIES PASS_REGULAR_EXPRESSION "${output}\n.*succeeded")
endfunction()

example(first.c "rank 1 of 2: the sum is 3" $<TARGET_FILE:tutti-run> -n 2)
example(overlap.cpp "rank 1: the last mean is 6" $<TARGET_FILE:tutti-run> -n 2)
example(survive.cpp "with 4 ranks, the slope is 3.00" $<TARGET_FILE:tutti-run> -n 4 --restart 1)
example(threads.cpp "the sum is 500500")
