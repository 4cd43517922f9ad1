add_library(tutti_test_program STATIC program.cpp)
target_link_libraries(tutti_test_program PUBLIC tutti_internal)
target_compile_definitions(tutti_test_program PRIVATE
                           TUTTI_PROGRAMS="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_compile_options(tutti_test_program PRIVATE -O0)
add_dependencies(tutti_test_program tutti-run)

tutti_test(run SOURCES hosts_test.cpp run_test.cpp LIBRARIES tutti_test_program tutti_test_support)
target_compile_options(run_test PRIVATE -O0)

tutti_test(info SOURCES info_cluster_test.cpp info_test.cpp
           LIBRARIES tutti_info_report tutti_test_program tutti_test_support
                     nlohmann_json::nlohmann_json)
target_compile_options(info_test PRIVATE -O0)
target_compile_definitions(info_test PRIVATE TUTTI_SOURCE="${PROJECT_SOURCE_DIR}")
add_dependencies(info_test tutti-info)

tutti_test(observe SOURCES trace_test.cpp tune_test.cpp
           LIBRARIES tutti_test_program tutti_test_support nlohmann_json::nlohmann_json)
target_compile_options(observe_test PRIVATE -O0)
add_dependencies(observe_test tutti-tune tutti-info allreduce_perf)
