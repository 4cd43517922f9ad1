tutti_test(chaos
  SOURCES call_runner.cpp chaos_test.cpp checks.cpp injector.cpp journal.cpp program.cpp
          scenario.cpp supervisor.cpp
  LIBRARIES tutti_test_support)
target_compile_options(chaos_test PRIVATE -O0)
