add_executable(faulty_allreduce_perf faulty_allreduce.cpp)
target_link_libraries(faulty_allreduce_perf PRIVATE tutti_perf_driver)
target_link_options(faulty_allreduce_perf PRIVATE -Wl,--wrap=tutti_allreduce)

tutti_test(perf SOURCES perf_test.cpp LIBRARIES tutti_test_program nlohmann_json::nlohmann_json)
target_compile_options(perf_test PRIVATE -O0)
add_dependencies(perf_test perf_programs faulty_allreduce_perf)
if(TARGET tutti_cuda_stand_in)
  target_compile_definitions(perf_test PRIVATE TUTTI_STAND_IN="$<TARGET_FILE_DIR:tutti_cuda_stand_in>")
  add_dependencies(perf_test tutti_cuda_ipc tutti_cuda_stand_in gpu_with_tutti gpu_with_copy)
endif()

# The system's Python comes first, since the tests may run as a user who cannot read root's own.
find_program(TUTTI_PYTHON3 python3 HINTS /usr/bin NO_CMAKE_FIND_ROOT_PATH)
if(TUTTI_PYTHON3)
  add_test(NAME "figures: the performance page and its plot match the results"
           COMMAND ${TUTTI_PYTHON3} ${PROJECT_SOURCE_DIR}/perf/figures.py --check)
  add_test(NAME "figures: the check notices an edit and a missing result"
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/figures_test ${TUTTI_PYTHON3})
  add_test(NAME "figures: the GPU yardstick judges made-up figures"
           COMMAND ${TUTTI_PYTHON3} ${CMAKE_CURRENT_SOURCE_DIR}/gpu_yardstick_test.py)
endif()
