target_sources(tutti_cuda_stand_in PRIVATE passes.cpp)

# This library lies beside the driver's stand-in, with the real one's name and symbol version.
add_library(tutti_cublas_stand_in SHARED cublas_lt.cpp)
target_link_libraries(tutti_cublas_stand_in PUBLIC tutti_cuda_stand_in)
target_compile_options(tutti_cublas_stand_in PRIVATE -O1)
target_link_options(tutti_cublas_stand_in PRIVATE LINKER:--default-symver)
set_target_properties(tutti_cublas_stand_in PROPERTIES
  OUTPUT_NAME cublasLt SOVERSION ${CUDAToolkit_VERSION_MAJOR} CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/stand_in)
