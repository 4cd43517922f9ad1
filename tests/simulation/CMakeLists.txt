# The simulation is a library so that it is optimised, since a long run makes a million calls.
add_library(tutti_simulation STATIC
  collectives.cpp flow.cpp link.cpp messages.cpp network.cpp scenario.cpp ../support/reference.cpp)
target_link_libraries(tutti_simulation PUBLIC tutti_host)
if(NOT TUTTI_SANITIZE)
  target_compile_options(tutti_simulation PRIVATE -O2)
endif()

tutti_test(simulation SOURCES simulation_test.cpp LIBRARIES tutti_simulation)
target_compile_options(simulation_test PRIVATE -O0)
