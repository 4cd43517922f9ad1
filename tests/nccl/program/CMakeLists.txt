set(preload ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/tutti-nccl)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_executable(nccl_program calls.c device.c main.c numbers.c)
target_compile_options(nccl_program PRIVATE -O1)
add_dependencies(nccl_program tutti tutti_nccl tutti_cuda_ipc tutti_cuda_stand_in)

# A sanitizer's runtime must come before any preloaded library, and its own dlopen hides the caller.
if(TUTTI_SANITIZE)
  set(preload "")
  target_link_libraries(nccl_program PRIVATE tutti_nccl m)
else()
  target_link_libraries(nccl_program PRIVATE ${NCCL_LIBRARY} m)

  add_library(nccl-plugin MODULE plugin.c)
  set_target_properties(nccl-plugin PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/plugins)
  add_executable(nccl_loader loader.c)
  set_target_properties(nccl_loader PROPERTIES BUILD_RPATH $ORIGIN/plugins)
  target_link_options(nccl_loader PRIVATE LINKER:--enable-new-dtags)
  add_dependencies(nccl_loader nccl-plugin tutti_nccl)
  add_test(NAME "nccl: dlopen gives tutti for any libnccl, and obeys its caller's RUNPATH"
    COMMAND ${preload} $<TARGET_FILE:nccl_loader> ${NCCL_LIBRARY})
endif()

set(host_variables NCCL_SOCKET_IFNAME=lo)
set(cuda_variables NCCL_SOCKET_IFNAME=lo LD_LIBRARY_PATH=$<TARGET_FILE_DIR:tutti_cuda_stand_in>)
foreach(memory host cuda)
  foreach(arrangement parent rank all group)
    add_test(NAME "nccl: a C program gets the right results: ${memory} ${arrangement}"
      COMMAND env ${${memory}_variables} ${preload} $<TARGET_FILE:nccl_program> ${memory} ${arrangement})
  endforeach()
endforeach()
