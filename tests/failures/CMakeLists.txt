tutti_test(failures
  SOURCES abort_test.cpp callbacks_test.cpp fields_test.cpp loss_test.cpp messages_test.cpp mismatch_test.cpp
          process_test.cpp silence_test.cpp waiting_test.cpp
  LIBRARIES tutti_test_support)
target_compile_options(failures_test PRIVATE -O0)

# These tests kill their processes, so a sanitizer could report nothing.
if(NOT TUTTI_SANITIZE)
  tutti_test(leftovers SOURCES leftovers_test.cpp LIBRARIES tutti_test_support tutti_test_program)
  target_compile_options(leftovers_test PRIVATE -O0)
  add_dependencies(leftovers_test allreduce_perf)

  tutti_test(reports SOURCES reports_test.cpp LIBRARIES tutti_test_support tutti_test_program)
  target_compile_options(reports_test PRIVATE -O0)
  add_dependencies(reports_test tutti-info)
endif()
