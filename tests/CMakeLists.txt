find_package(Catch2 2.13 REQUIRED)
include(Catch)

# Debian has Catch2's main function ready, which spares each build a slow file.
if(TARGET Catch2::Catch2WithMain AND NOT CMAKE_CROSSCOMPILING)
  add_library(tutti_test_main INTERFACE)
  target_link_libraries(tutti_test_main INTERFACE Catch2::Catch2WithMain tutti_internal)
else()
  add_library(tutti_test_main STATIC main.cpp)
  target_link_libraries(tutti_test_main PUBLIC Catch2::Catch2 tutti_internal)
  target_compile_options(tutti_test_main PRIVATE -O0)
endif()

# A sanitizer's build leaves out the cases that are tagged [slow], and those tagged [forks]: a fork
# while another thread allocates leaves the sanitizer's allocator locked in the child.
if(TUTTI_SANITIZE)
  set(cases TEST_SPEC "~[slow]~[forks]~[.]")
endif()

# tutti_test(NAME SOURCES file... [LIBRARIES target...]): a program whose cases ctest runs one by one.
function(tutti_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE tutti_test_main ${ARG_LIBRARIES})
  target_compile_options(${name}_test PRIVATE ${tutti_quick_to_compile})
  target_compile_definitions(${name}_test PRIVATE TUTTI_PROGRAMS="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  catch_discover_tests(${name}_test TEST_PREFIX "${name}: " ${cases})
endfunction()

add_test(NAME "layers: no include reaches upward" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/layers.py)
add_test(NAME "layers: the check finds each kind of forbidden include"
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/layers.py --self-test)

add_subdirectory(support)
add_subdirectory(algorithms)
add_subdirectory(reduce)
add_subdirectory(transports)
add_subdirectory(simulation)
add_subdirectory(api)
add_subdirectory(failures)
add_subdirectory(process)
add_subdirectory(survival)
add_subdirectory(scaling)
add_subdirectory(chaos)
add_subdirectory(cuda)
add_subdirectory(fused)
add_subdirectory(nccl)
add_subdirectory(rdma)
add_subdirectory(fuzz)
add_subdirectory(tools)
add_subdirectory(bootstrap)
add_subdirectory(perf)
add_subdirectory(manual)
