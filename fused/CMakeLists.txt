# Debian's package file for oneDNN requires OpenCL's headers, which nothing here uses.
find_path(DNNL_INCLUDE_DIR dnnl.hpp)
find_library(DNNL_LIBRARY dnnl)
find_package(OpenMP QUIET COMPONENTS CXX)
if(NOT DNNL_INCLUDE_DIR OR NOT DNNL_LIBRARY OR NOT OpenMP_CXX_FOUND)
  return()
endif()
add_library(tutti_dnnl INTERFACE)
target_include_directories(tutti_dnnl SYSTEM INTERFACE ${DNNL_INCLUDE_DIR})
target_link_libraries(tutti_dnnl INTERFACE ${DNNL_LIBRARY} OpenMP::OpenMP_CXX)

# The code that the library shares with its CUDA module.
add_library(tutti_fused_common STATIC problem.cpp tile_comm.cpp)
target_link_libraries(tutti_fused_common PUBLIC tutti tutti_internal)
target_compile_definitions(tutti_fused_common PUBLIC TUTTI_RELEASE="${PROJECT_VERSION}")

# lines.cpp comes first, since clang must see a function's versions before its first use.
add_library(tutti_fused SHARED
  cpu/lines.cpp
  api.cpp
  cpu/cpu.cpp
  cpu/product.cpp
  cpu/threads.cpp
  cuda/module.cpp)
add_library(tutti::fused ALIAS tutti_fused)
target_link_libraries(tutti_fused PUBLIC tutti PRIVATE tutti_fused_common tutti_dnnl ${CMAKE_DL_LIBS})
# Lets the compiler vectorise a choice between floats. Calls run with all traps off.
target_compile_options(tutti_fused PRIVATE -fno-trapping-math)

# A communicator may call back into the library after a dlclose, so it is never unloaded.
set(exports ${PROJECT_SOURCE_DIR}/lib/api/exports.map)
target_link_options(tutti_fused PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(tutti_fused PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${exports} EXPORT_NAME fused)

install(TARGETS tutti_fused EXPORT tutti)

add_subdirectory(cuda)
