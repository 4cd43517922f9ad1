tutti_test(process
  SOURCES deadlines_test.cpp fork_test.cpp
  LIBRARIES tutti_test_program tutti_test_support tutti_modules)
target_compile_options(process_test PRIVATE -O0)
