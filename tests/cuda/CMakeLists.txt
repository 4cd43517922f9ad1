if(NOT TARGET tutti_cuda_ipc)
  return()
endif()
find_package(CUDAToolkit REQUIRED)
add_subdirectory(stand_in)

# Without the stand-in's folder, this program runs on the real driver.
tutti_test(cuda
  SOURCES drivers_test.cpp failures_test.cpp graphs_test.cpp layouts_test.cpp on_gpu.cpp results_test.cpp
          stand_in_test.cpp streams_test.cpp survival_test.cpp transfers_test.cpp
  LIBRARIES tutti_test_support tutti_cuda_stand_in)
add_dependencies(cuda_test tutti_cuda_ipc)
