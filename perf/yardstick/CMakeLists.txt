# programs.py compiles these files itself, once for each library. This target is never built: it
# puts them in compile_commands.json for the linter, which needs libopenmpi-dev and libgloo-dev.
# with_oneccl.cpp is left out, since Debian does not package the headers of oneCCL.
add_library(tutti_yardstick OBJECT EXCLUDE_FROM_ALL
  delay.cpp hop.cpp stream.cpp with_floor.cpp with_tutti.cpp)
target_link_libraries(tutti_yardstick PRIVATE tutti_internal)
set_target_properties(tutti_yardstick PROPERTIES UNITY_BUILD OFF)

pkg_check_modules(open_mpi QUIET ompi-c)
if(open_mpi_FOUND)
  target_sources(tutti_yardstick PRIVATE with_mpi.cpp)
  target_include_directories(tutti_yardstick SYSTEM PRIVATE ${open_mpi_INCLUDE_DIRS})
endif()

find_path(GLOO_INCLUDE_DIR gloo/allreduce.h)
if(GLOO_INCLUDE_DIR)
  target_sources(tutti_yardstick PRIVATE with_gloo.cpp)
  target_include_directories(tutti_yardstick SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
endif()

if(TARGET tutti_cuda_ipc)
  add_subdirectory(gpu)
endif()
