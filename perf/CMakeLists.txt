find_package(CLI11 2.1 REQUIRED)

add_library(tutti_perf_driver STATIC
  driver.cpp elements.cpp flags.cpp gpu.cpp job.cpp operations.cpp rank.cpp report.cpp)
target_link_libraries(tutti_perf_driver PUBLIC tutti_internal
                                        PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# These two files are never timed, and optimising their header-only libraries takes long.
set_source_files_properties(flags.cpp report.cpp PROPERTIES COMPILE_OPTIONS -O0)

target_link_libraries(tutti_perf_driver PUBLIC tutti)

# A wheel holds a whole copy for each symbolic link, so there the link is a script.
function(add_perf_link name program)
  set(link ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name})
  if(SKBUILD)
    file(GENERATE OUTPUT ${link} CONTENT "#!/bin/bash\nexec -a ${name} \"\${0%/*}/${program}\" \"$@\"\n")
  else()
    add_custom_command(TARGET ${program} POST_BUILD
                       COMMAND ${CMAKE_COMMAND} -E create_symlink ${program} ${link})
  endif()
  install(PROGRAMS ${link} TYPE BIN)
endfunction()

add_custom_target(perf_programs)
foreach(operation allreduce allgather reduce_scatter broadcast reduce gather scatter alltoall
                  alltoallv sendrecv hypercube barrier)
  add_executable(${operation}_perf main.cpp)
  target_compile_definitions(${operation}_perf PRIVATE TUTTI_PERF_OPERATION="${operation}")
  target_link_libraries(${operation}_perf PRIVATE tutti_perf_driver)
  add_dependencies(perf_programs ${operation}_perf)
  install(TARGETS ${operation}_perf)

  # nccl-tests' names are links. NVIDIA's containers have each of them with the suffix _mpi too.
  string(REGEX REPLACE "^all(reduce|gather)$" "all_\\1" nccl_name ${operation})
  set(links ${nccl_name}_perf ${nccl_name}_perf_mpi)
  list(REMOVE_ITEM links ${operation}_perf barrier_perf_mpi)
  foreach(name ${links})
    add_perf_link(${name} ${operation}_perf)
  endforeach()
endforeach()

add_executable(recovery_perf recovery.cpp)
target_link_libraries(recovery_perf
  PRIVATE tutti tutti_internal CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_options(recovery_perf PRIVATE -Og)

add_executable(nccl_perf nccl.cpp)
target_link_libraries(nccl_perf
  PRIVATE tutti tutti_nccl tutti_internal CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_options(nccl_perf PRIVATE -O1)

if(TARGET tutti_fused)
  add_executable(matmul_reduce_scatter_perf fused.cpp)
  target_link_libraries(matmul_reduce_scatter_perf
    PRIVATE tutti_dnnl tutti_fused tutti_internal CLI11::CLI11 nlohmann_json::nlohmann_json)
  # All the code that this program times is in libraries, so it needs little optimisation.
  target_compile_options(matmul_reduce_scatter_perf PRIVATE -Og)
  install(TARGETS matmul_reduce_scatter_perf)
endif()

add_subdirectory(yardstick)
