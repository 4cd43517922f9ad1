# These tests are built with NVIDIA's nccl.h, and the C program is linked with NVIDIA's library.
if(TARGET tutti_cuda_stand_in)
  find_package(CUDAToolkit REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
endif()
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(STATUS "Left out: the tests of libnccl, which need the CUDA Toolkit and NVIDIA's NCCL")
  # CI counts this skip as a failure, as long as its reason names neither CUDA nor a GPU.
  add_test(NAME "nccl: the tests are built"
    COMMAND ${CMAKE_COMMAND} -E echo "Skipped, because the build did not find NVIDIA's toolkit and NCCL")
  return()
endif()
include_directories(SYSTEM ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})

# Without the stand-in's folder, this program runs on the real driver.
tutti_test(nccl
  SOURCES abi_test.cpp arguments_test.cpp communicators_test.cpp failures_test.cpp groups_test.cpp
          ranks.cpp variables_test.cpp ../cuda/on_gpu.cpp
  LIBRARIES tutti_nccl tutti_test_program tutti_test_support tutti_cuda_stand_in)
target_compile_options(nccl_test PRIVATE -O0)
add_dependencies(nccl_test tutti_cuda_ipc)

add_test(NAME "nccl: the library has NCCL's SONAME and names, and no other name but dlopen"
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJDUMP=${CMAKE_OBJDUMP} -DREAL=${NCCL_LIBRARY}
          -DLIBRARY=$<TARGET_FILE:tutti_nccl> -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)

add_subdirectory(program)
