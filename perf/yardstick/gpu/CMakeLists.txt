# The programs gpu_with_*, which gpu_yardstick.py runs. They are built only on request.
add_library(tutti_gpu_harness OBJECT EXCLUDE_FROM_ALL harness.cpp)
target_link_libraries(tutti_gpu_harness PUBLIC tutti_internal CUDA::cuda_driver)
add_custom_target(gpu_yardstick)

function(tutti_gpu_yardstick library source)
  add_executable(gpu_with_${library} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(gpu_with_${library} PRIVATE tutti_gpu_harness ${ARGN})
  # The toolkit's libcuda.so is a stub, which no search path may lead to at run time.
  set_target_properties(gpu_with_${library} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/../lib" UNITY_BUILD OFF)
  add_dependencies(gpu_yardstick gpu_with_${library})
endfunction()

tutti_gpu_yardstick(tutti with_tutti.cpp tutti)
tutti_gpu_yardstick(copy with_copy.cpp)

list(GET TUTTI_CUDA_ARCHITECTURES 0 oldest)
list(JOIN TUTTI_CUDA_ARCHITECTURES ,sm_ codes)
add_custom_command(OUTPUT with_bare.o DEPENDS with_bare.cu bare_kernels.hpp library.hpp VERBATIM
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -c -O3 -std=c++20 -Werror all-warnings -Xcompiler -fPIC
          -arch=compute_${oldest} -code=sm_${codes},compute_${oldest}
          ${CMAKE_CURRENT_SOURCE_DIR}/with_bare.cu -o with_bare.o)
tutti_gpu_yardstick(bare ${CMAKE_CURRENT_BINARY_DIR}/with_bare.o CUDA::cudart_static)

# fetch_nccl.py fills this folder.
set(nccl ${PROJECT_BINARY_DIR}/nccl)
if(EXISTS ${nccl}/libnccl.so.2)
  tutti_gpu_yardstick(nccl with_nccl.cpp ${nccl}/libnccl.so.2)
  target_include_directories(gpu_with_nccl SYSTEM PRIVATE ${nccl})
endif()
