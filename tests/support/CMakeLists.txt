# Helpers for the tests that go through the C ABI.
add_library(tutti_test_support STATIC
  board.cpp buffer.cpp dice.cpp hosts.cpp job.cpp reference.cpp trial.cpp)
target_link_libraries(tutti_test_support PUBLIC tutti_internal $<TARGET_NAME_IF_EXISTS:tutti>)
target_compile_options(tutti_test_support PRIVATE -O1)
