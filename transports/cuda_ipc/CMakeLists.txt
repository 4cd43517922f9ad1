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

# tutti_cuda_module(TARGET NAME source...): a module whose driver.cpp embeds the kernels of NAME.cu.
function(tutti_cuda_module target name)
  # One PTX serves every architecture, so the front end runs once.
  list(GET TUTTI_CUDA_ARCHITECTURES 0 oldest)
  list(JOIN TUTTI_CUDA_ARCHITECTURES ,sm_ codes)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
  add_custom_command(OUTPUT ${fatbin} DEPENDS ${name}.cu DEPFILE ${fatbin}.d VERBATIM
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++20 -fmad=false -Werror all-warnings --expt-relaxed-constexpr
            -arch=compute_${oldest} -code=sm_${codes},compute_${oldest} -MD -MF ${fatbin}.d
            -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
            ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cu -o ${fatbin})
  add_library(${target} MODULE driver.cpp ${ARGN} ${fatbin})
  set_source_files_properties(driver.cpp PROPERTIES
    COMPILE_DEFINITIONS TUTTI_FATBIN="${fatbin}" OBJECT_DEPENDS ${fatbin} SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(${target} PRIVATE tutti_internal CUDA::cuda_driver)
  # The toolkit's libcuda.so is a stub, which no search path may lead to at run time.
  set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
endfunction()

tutti_cuda_module(tutti_cuda_ipc kernel)
set_target_properties(tutti_cuda_ipc PROPERTIES OUTPUT_NAME cuda_ipc PREFIX "" INSTALL_RPATH "$ORIGIN/.."
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/tutti)
install(TARGETS tutti_cuda_ipc DESTINATION ${CMAKE_INSTALL_LIBDIR}/tutti)
