# The simulation is a library so that it is optimised, since a long run makes a million calls.
add_library(tutti_simulation STATIC
  block.cpp collectives.cpp device_end.cpp flow.cpp gpu_calls.cpp link.cpp machines.cpp messages.cpp
  network.cpp scenario.cpp ../support/reference.cpp)
target_link_libraries(tutti_simulation PUBLIC tutti_gpu)
# The kernel is slow to compile, so it is built beside the rest, and optimised less.
set_source_files_properties(block.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS ${tutti_quick_to_compile})
if(NOT TUTTI_SANITIZE)
  target_compile_options(tutti_simulation PRIVATE -O2)
endif()

tutti_test(simulation SOURCES simulation_test.cpp watch_test.cpp LIBRARIES tutti_simulation)
target_compile_options(simulation_test PRIVATE -O0)
