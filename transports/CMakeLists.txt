add_library(tutti_transports STATIC backlog.cpp shm/peer.cpp shm/shm.cpp tcp/tcp.cpp)
target_link_libraries(tutti_transports PUBLIC tutti_os)
# Lets a prefetch ask for a cache line in order to write it. Every x86-64 CPU accepts that.
target_compile_options(tutti_transports PRIVATE $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-mprfchw>)

# A transport that is loaded at run time, so that libtutti needs none of its libraries.
function(tutti_module name)
  cmake_parse_arguments(ARG "" "NEEDS" "SOURCES" ${ARGN})
  string(TOUPPER TUTTI_WITH_${name} wanted)
  set(${wanted} AUTO CACHE STRING "Build the ${name} transport: ON, OFF, or AUTO if ${ARG_NEEDS} is found")
  if(${wanted} STREQUAL AUTO)
    pkg_check_modules(${name} IMPORTED_TARGET ${ARG_NEEDS})
  elseif(${wanted})
    pkg_check_modules(${name} IMPORTED_TARGET ${ARG_NEEDS} REQUIRED)
  endif()
  if(NOT TARGET PkgConfig::${name})
    return()
  endif()
  add_library(tutti_${name} MODULE ${ARG_SOURCES})
  target_link_libraries(tutti_${name} PRIVATE tutti_internal PkgConfig::${name})
  set_target_properties(tutti_${name} PROPERTIES
    OUTPUT_NAME ${name} PREFIX "" INSTALL_RPATH "$ORIGIN/.." INSTALL_RPATH_USE_LINK_PATH ON
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/tutti)
  install(TARGETS tutti_${name} DESTINATION ${CMAKE_INSTALL_LIBDIR}/tutti)
endfunction()

tutti_module(verbs NEEDS libibverbs>=1.13
  SOURCES verbs/device.cpp verbs/pinning.cpp verbs/ports.cpp verbs/rail.cpp verbs/verbs.cpp)
tutti_module(ucx NEEDS ucx>=1.13 SOURCES ucx/runtime.cpp ucx/ucx.cpp)
add_subdirectory(cuda_ipc)
