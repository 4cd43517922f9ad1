if(NOT TARGET tutti_cuda_ipc OR NOT TARGET CUDA::cublasLt)
  return()
endif()

tutti_cuda_module(tutti_fused_cuda passes gpu.cpp product.cpp)
target_link_libraries(tutti_fused_cuda PRIVATE tutti_fused_common CUDA::cublasLt)
set_target_properties(tutti_fused_cuda PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS tutti_fused_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
