# The checker is a library so that it is optimised as the product is.
add_library(tutti_checker STATIC checker.cpp lowered.cpp)
target_link_libraries(tutti_checker PUBLIC tutti_gpu)

tutti_test(algorithms SOURCES plans_test.cpp programs_test.cpp scale_test.cpp LIBRARIES tutti_checker)
if(NOT TUTTI_SANITIZE)
  target_compile_definitions(algorithms_test PRIVATE TUTTI_HEAVY_TESTS)
endif()
