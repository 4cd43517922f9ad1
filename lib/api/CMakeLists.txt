add_library(tutti SHARED
  collectives.cpp
  communicators.cpp
  library.cpp
  memory.cpp
  submission.cpp
  transfers.cpp
  uneven.cpp
  works.cpp)
add_library(tutti::tutti ALIAS tutti)
target_include_directories(tutti PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# For tutti.hpp. It has no effect on a program in C.
target_compile_features(tutti INTERFACE cxx_std_20)
target_link_libraries(tutti PRIVATE tutti_gpu)
target_compile_definitions(tutti PRIVATE TUTTI_VERSION="${PROJECT_VERSION}")

# The library's threads may outlive a dlclose, so it is never unloaded.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(tutti PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(tutti PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${exports})
# Any RUNPATH makes the loader ignore the program's RPATH. conda's Python would then get the system's
# OpenSSL, and could not import ssl. So there is one only for dependencies outside the system's folders.
set_target_properties(tutti PROPERTIES INSTALL_RPATH "" INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS tutti EXPORT tutti INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/tutti TYPE INCLUDE)
