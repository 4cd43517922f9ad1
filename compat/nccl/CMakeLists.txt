# Every name of NCCL gets a weak definition, which the real one replaces, and a second name with a p
# before it for profilers. The few functions that return a number or a team give -1 in each field.
set(missing "int report_unsupported(const char* function);\ntypedef struct { int fields[3]; } Team;\n")
set(aliases "")
tutti_read_names(functions.txt functions)
list(TRANSFORM functions PREPEND nccl)
foreach(name ${functions})
  set(report "report_unsupported(\"${name}\")")
  if(name MATCHES "^nccl(TeamRankTo|LLA2ACalcSlots)")
    set(definition "int ${name}(void) { ${report}; return -1; }")
  elseif(name MATCHES "^ncclTeam")
    set(definition "Team ${name}(void) { ${report}; return (Team){{-1, -1, -1}}; }")
  else()
    set(definition "int ${name}(void) { return ${report}; }")
  endif()
  string(APPEND missing "__attribute__((weak)) ${definition}\n")
  string(APPEND aliases "p${name} = ${name};\n")
endforeach()
file(GENERATE OUTPUT missing.c CONTENT "${missing}")
file(GENERATE OUTPUT aliases.ld CONTENT "${aliases}")

add_library(tutti_nccl SHARED
  abi.cpp
  call.cpp
  comm.cpp
  communicators.cpp
  dlopen.c
  driver.cpp
  errors.cpp
  group.cpp
  log.cpp
  memory.cpp
  operations.cpp
  settings.cpp
  task.cpp
  variables.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/missing.c)
set_source_files_properties(dlopen.c PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O2;-fno-sanitize=all")

# The library depends on nothing but the C library. abi.hpp says why.
add_dependencies(tutti_nccl tutti)
target_include_directories(tutti_nccl PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(tutti_nccl PRIVATE TUTTI_SONAME="$<TARGET_SONAME_FILE_NAME:tutti>")
target_link_libraries(tutti_nccl PRIVATE
  fmt::fmt-header-only Threads::Threads ${CMAKE_DL_LIBS} ${CMAKE_CURRENT_BINARY_DIR}/aliases.ld)
if(NOT TUTTI_SANITIZE)
  target_link_options(tutti_nccl PRIVATE -static-libstdc++ -static-libgcc)
endif()
# It has threads and an exit handler, so it is never unloaded. Its own references must not be bound
# to an NCCL that the process has loaded.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(tutti_nccl PRIVATE
  LINKER:--version-script=${exports} LINKER:-z,nodelete LINKER:-Bsymbolic LINKER:--gc-sections)

# Neither the loader nor the linker searches this folder, and no libnccl.so leads to the file.
set(folder ${CMAKE_INSTALL_LIBDIR}/tutti/nccl)
set_target_properties(tutti_nccl PROPERTIES
  OUTPUT_NAME nccl SUFFIX .so.2 LINK_DEPENDS ${exports} INSTALL_RPATH ""
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/tutti/nccl)
install(TARGETS tutti_nccl LIBRARY DESTINATION ${folder})

set(from_programs_to_library ../lib/tutti/nccl)
configure_file(tutti-nccl.in ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/tutti-nccl @ONLY)
file(RELATIVE_PATH from_programs_to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/tutti/nccl)
configure_file(tutti-nccl.in tutti-nccl @ONLY)
install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/tutti-nccl TYPE BIN)
