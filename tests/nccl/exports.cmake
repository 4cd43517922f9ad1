# Fails unless LIBRARY has the SONAME of the library REAL and all its nccl* and pnccl* names, and
# exports no other kind of name but dlopen. NM and OBJDUMP are those programs.
foreach(file LIBRARY REAL)
  execute_process(COMMAND ${NM} --dynamic --defined-only --format=just-symbols ${${file}}
                  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^\n]+" ${file}_names "${symbols}")
  execute_process(COMMAND ${OBJDUMP} --private-headers ${${file}}
                  OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "SONAME +libnccl\\.so\\.2\n" soname "${headers}")
  if(NOT soname OR NOT "${${file}_names}" MATCHES "pncclAllReduce")
    message(FATAL_ERROR "${${file}} is no libnccl.so.2")
  endif()
endforeach()

set(missing ${REAL_names})
list(FILTER missing INCLUDE REGEX "^p?nccl")
list(REMOVE_ITEM missing ${LIBRARY_names})
set(extra ${LIBRARY_names})
list(FILTER extra EXCLUDE REGEX "^(p?nccl[A-Za-z0-9_]+|dlopen)$")
if(missing OR extra)
  message(FATAL_ERROR "missing: ${missing}\nextra: ${extra}")
endif()
