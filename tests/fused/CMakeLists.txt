if(NOT TARGET tutti_fused)
  return()
endif()

add_library(tutti_fused_sample STATIC sample.cpp)
target_link_libraries(tutti_fused_sample PUBLIC tutti_fused tutti_test_support)
tutti_test(fused SOURCES failures_test.cpp results_test.cpp LIBRARIES tutti_dnnl tutti_fused_sample)

# Without the stand-ins' folder, this program runs on the real driver and the real cuBLASLt.
if(TARGET tutti_fused_cuda)
  find_package(CUDAToolkit REQUIRED)
  add_subdirectory(stand_in)
  tutti_test(fused_cuda
    SOURCES cuda_test.cpp ../cuda/on_gpu.cpp LIBRARIES tutti_fused_sample tutti_cublas_stand_in)
  target_link_options(fused_cuda_test PRIVATE LINKER:--no-as-needed)
  add_dependencies(fused_cuda_test tutti_cuda_ipc tutti_fused_cuda)
  # Any other symbol of the driver's might keep the module from loading on an older one.
  add_test(NAME "fused: the CUDA module links only cuGetProcAddress of the driver"
    COMMAND sh -c "test \"$(${CMAKE_NM} -Du $<TARGET_FILE:tutti_fused_cuda> | grep -o ' cu[A-Z].*')\" = ' cuGetProcAddress_v2'")
endif()

set(header ${PROJECT_SOURCE_DIR}/include/tutti/fused.h)
add_test(NAME "fused: the header is strict C99"
  COMMAND ${CMAKE_C_COMPILER} -std=c99 -pedantic-errors -Wall -Wextra -Wstrict-prototypes -Werror
          -fsyntax-only -I${PROJECT_SOURCE_DIR}/include -x c ${header})
add_test(NAME "fused: the library exports the header's functions and nothing else"
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:tutti_fused> -DHEADER=${header}
          -P ${PROJECT_SOURCE_DIR}/tests/api/exports.cmake)
add_test(NAME "fused: the perf program checks its results"
  COMMAND tutti-run -n 2 $<TARGET_FILE:matmul_reduce_scatter_perf> 37x19x11 -d all --rounds 1 -n 2)
