add_executable(spoilt_allreduce_perf spoilt_allreduce.cpp)
target_link_libraries(spoilt_allreduce_perf PRIVATE tutti_perf_driver)
target_link_options(spoilt_allreduce_perf PRIVATE -Wl,--wrap=tutti_allreduce)

tutti_test(perf SOURCES perf_test.cpp LIBRARIES tutti_test_program nlohmann_json::nlohmann_json)
target_compile_options(perf_test PRIVATE -O0)
add_dependencies(perf_test perf_programs spoilt_allreduce_perf)
