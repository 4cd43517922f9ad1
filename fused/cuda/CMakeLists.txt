if(NOT TARGET tutti_cuda_ipc OR NOT TARGET CUDA::cublasLt)
  return()
endif()

list(GET TUTTI_CUDA_ARCHITECTURES 0 oldest)
list(JOIN TUTTI_CUDA_ARCHITECTURES ,sm_ codes)
set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/passes.fatbin)
add_custom_command(OUTPUT ${fatbin}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++20 -fmad=false -Werror all-warnings
          -arch=compute_${oldest} -code=sm_${codes},compute_${oldest}
          -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
          ${CMAKE_CURRENT_SOURCE_DIR}/passes.cu -o ${fatbin}
  DEPENDS passes.cu passes.hpp ../elements.hpp
  VERBATIM)

add_library(tutti_fused_cuda MODULE driver.cpp gpu.cpp product.cpp ${fatbin})
target_compile_definitions(tutti_fused_cuda PRIVATE TUTTI_FATBIN="${fatbin}")
target_link_libraries(tutti_fused_cuda PRIVATE tutti_fused_channel CUDA::cublasLt CUDA::cuda_driver)
set_source_files_properties(driver.cpp PROPERTIES OBJECT_DEPENDS ${fatbin} SKIP_UNITY_BUILD_INCLUSION ON)
# The toolkit's libcuda.so is a stub, which no search path may lead to at run time.
set_target_properties(tutti_fused_cuda PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")
install(TARGETS tutti_fused_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
