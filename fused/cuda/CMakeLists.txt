if(NOT TARGET tutti_cuda_ipc OR NOT TARGET CUDA::cublasLt)
  return()
endif()

tutti_cuda_module(tutti_fused_cuda passes gpu.cpp in_context.cpp ordering.cpp product.cpp)
target_link_libraries(tutti_fused_cuda PRIVATE tutti_fused_common CUDA::cublasLt)
# A graph may call back into the module after a dlclose, so it is never unloaded.
target_link_options(tutti_fused_cuda PRIVATE LINKER:-z,nodelete)
set_target_properties(tutti_fused_cuda PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS tutti_fused_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
