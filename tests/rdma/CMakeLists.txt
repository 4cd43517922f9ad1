# Only the cases of ports_test.cpp and setup_test.cpp run by themselves. Tags hide the others.
tutti_test(rdma
  SOURCES flight_test.cpp gpu_direct_test.cpp jobs_test.cpp ports_test.cpp setup_test.cpp
          ucx_test.cpp verbs_test.cpp ../transports/ends.cpp
          ${PROJECT_SOURCE_DIR}/transports/verbs/ports.cpp
  LIBRARIES tutti_test_support tutti_control)
target_compile_options(rdma_test PRIVATE -O0)
# This file makes the tests' data, which is slow under emulation unless it is optimized.
set_source_files_properties(../transports/ends.cpp PROPERTIES
  COMPILE_OPTIONS -O1 SKIP_UNITY_BUILD_INCLUSION ON)

# UCX patches the C library's memory calls, which the sanitizers have taken over.
if(TUTTI_SANITIZE)
  return()
endif()

if(TARGET tutti_verbs)
  pkg_check_modules(ibverbs REQUIRED IMPORTED_TARGET libibverbs)
  add_library(dma_buf_stand_in MODULE dma_buf_stand_in.cpp)
  target_link_libraries(dma_buf_stand_in PRIVATE PkgConfig::ibverbs)
  set_target_properties(dma_buf_stand_in PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(rdma_test dma_buf_stand_in)
endif()

if(TARGET tutti_ucx)
  function(ucx_test name)
    add_test(NAME "ucx: ${name}" COMMAND ${ARGN})
    set_tests_properties("ucx: ${name}" PROPERTIES
      ENVIRONMENT "TRANSPORT_UNDER_TEST=ucx;UCX_NET_DEVICES=lo;PROPERTY_RUNS=8")
  endfunction()
  ucx_test("conformance over shared memory" conformance_test)
  ucx_test("conformance over TCP" env UCX_TLS=tcp $<TARGET_FILE:conformance_test>)
  ucx_test("conformance on a long path"
    env UCX_TLS=tcp FLIGHT_BYTES=4194304 $<TARGET_FILE:conformance_test>)
  ucx_test("bytes in flight" env UCX_TLS=tcp $<TARGET_FILE:rdma_test> [flight])
  ucx_test("jobs" rdma_test [job],[ucx])
  ucx_test("random programs" api_test "random programs agree with the scalar reference")
endif()

# A guest with one CPU costs far less than one with two, whose ranks spin for each other.
# These are the longest tests, so they start first.
foreach(module ucx verbs)
  if(TARGET tutti_${module} AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    set(name "rdma: ${module} on Soft-RoCE")
    add_test(NAME ${name}
      COMMAND sh -c [[ [ "$(id -u)" = 0 ] || exec echo "Skipped, because $0"; exec "$@" ]]
              "it needs root to fetch Debian's kernel" ${CMAKE_CURRENT_SOURCE_DIR}/softroce
              ${CMAKE_CURRENT_SOURCE_DIR}/guest.sh ${PROJECT_BINARY_DIR}/tests ${module})
    set_tests_properties(${name} PROPERTIES LABELS rdma COST 100 TIMEOUT 900
      ENVIRONMENT "SOFTROCE_CPUS=1;SOFTROCE_TIMEOUT=850")
  endif()
endforeach()
