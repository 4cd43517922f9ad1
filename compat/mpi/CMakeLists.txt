# Every name of MPI gets a weak definition, which the real one replaces: a constant is zero, and a
# function ends the job with its name.
set(missing "void end_for_missing_function(const char* function);\n")
tutti_read_names(constants.txt constants)
foreach(name ${constants})
  string(APPEND missing "__attribute__((weak)) const long long MPIABI_${name} = 0;\n")
endforeach()
tutti_read_names(functions.txt functions)
list(TRANSFORM functions PREPEND MPI_)
foreach(name ${functions} MPIX_Query_cuda_support MPIX_Query_hip_support MPIX_Query_ze_support)
  string(REGEX REPLACE "^(MPIX?)_" "\\1ABI_" abi_name ${name})
  string(APPEND missing
    "__attribute__((weak)) void ${name}(void) { end_for_missing_function(\"${name}\"); }\n"
    "__attribute__((weak)) void ${abi_name}(void) { end_for_missing_function(\"${name}\"); }\n")
endforeach()
file(GENERATE OUTPUT missing.c CONTENT "${missing}")

add_library(tutti_mpi MODULE
  calls.cpp
  comm.cpp
  job.cpp
  open_mpi.cpp
  trampoline.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/missing.c)
target_link_libraries(tutti_mpi PRIVATE tutti tutti_internal)
# The library has a thread and an exit handler, so it is never unloaded. Its own references must not
# be bound to an Open MPI that the process has loaded.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(tutti_mpi PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete LINKER:-Bsymbolic)
set_target_properties(tutti_mpi PROPERTIES LINK_DEPENDS ${exports})
install(TARGETS tutti_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
