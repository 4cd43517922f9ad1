# The names in a file, without its comments.
function(tutti_read_names file variable)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(STRINGS ${file} lines REGEX "^[^#]")
  string(REPLACE " " ";" names "${lines}")
  set(${variable} ${names} PARENT_SCOPE)
endfunction()

add_subdirectory(mpi)
add_subdirectory(nccl)
