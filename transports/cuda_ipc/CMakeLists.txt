set(TUTTI_WITH_CUDA AUTO CACHE STRING "Build the cuda_ipc module: ON, OFF, or AUTO if the CUDA Toolkit is found")
set(TUTTI_CUDA_ARCHITECTURES "80;90" CACHE STRING "The sm_ numbers that get machine code; the first also gives PTX")
if(TUTTI_WITH_CUDA STREQUAL AUTO)
  find_package(CUDAToolkit 12.4 GLOBAL)
elseif(TUTTI_WITH_CUDA)
  find_package(CUDAToolkit 12.4 GLOBAL REQUIRED)
endif()
if(NOT TARGET CUDA::cuda_driver)
  if(TUTTI_WITH_CUDA AND NOT TUTTI_WITH_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "The CUDA Toolkit lacks libcuda.so, even as a stub")
  endif()
  return()
endif()

# One PTX serves every architecture, so the front end runs once.
list(GET TUTTI_CUDA_ARCHITECTURES 0 oldest)
list(TRANSFORM TUTTI_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE codes)
list(JOIN codes , codes)
set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
add_custom_command(OUTPUT ${fatbin}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++20
          -arch=compute_${oldest} -code=${codes},compute_${oldest} -fmad=false -Werror all-warnings
          -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
          ${CMAKE_CURRENT_SOURCE_DIR}/kernel.cu -o ${fatbin}
  DEPENDS kernel.cu kernel.hpp arithmetic.hpp launch.hpp
  VERBATIM)

add_library(tutti_cuda_ipc MODULE driver.cpp ${fatbin})
target_compile_definitions(tutti_cuda_ipc PRIVATE TUTTI_FATBIN="${fatbin}")
set_source_files_properties(driver.cpp PROPERTIES OBJECT_DEPENDS ${fatbin})
target_link_libraries(tutti_cuda_ipc PRIVATE tutti_internal CUDA::cuda_driver)
# The toolkit's libcuda.so is a stub, which no search path may lead to at run time.
set_target_properties(tutti_cuda_ipc PROPERTIES
  OUTPUT_NAME cuda_ipc PREFIX "" UNITY_BUILD OFF BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/.."
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/tutti)
install(TARGETS tutti_cuda_ipc DESTINATION ${CMAKE_INSTALL_LIBDIR}/tutti)
