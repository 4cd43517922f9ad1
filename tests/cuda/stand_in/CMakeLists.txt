# The stand-in has a folder of its own. Only a program that links it, or that has the folder in
# LD_LIBRARY_PATH, finds it in place of the driver.
add_library(tutti_cuda_stand_in SHARED contexts.cpp kernels.cpp memory.cpp streams.cpp)
target_link_libraries(tutti_cuda_stand_in PUBLIC tutti_internal)
target_include_directories(tutti_cuda_stand_in SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(tutti_cuda_stand_in PRIVATE -O1)
set_target_properties(tutti_cuda_stand_in PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/stand_in)
