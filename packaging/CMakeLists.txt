# What lets other builds find an installed tutti, and the Debian package.
include(CMakePackageConfigHelpers)

set(libraries tutti)
if(TARGET tutti_fused)
  list(APPEND libraries tutti_fused)
endif()

# The libraries need no other package in their users' builds, so the list of targets is the whole package.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tutti)
install(EXPORT tutti NAMESPACE tutti:: FILE tutti-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(tutti-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tutti-config-version.cmake DESTINATION ${package_folder})

# Paths start from the file itself, so that a prefix can be chosen late, and moved.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
           OUTPUT_VARIABLE from_libraries_to_headers)
foreach(library ${libraries})
  configure_file(${library}.pc.in ${library}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${library}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()

add_custom_target(update-symbols)
foreach(library ${libraries})
  set(compare ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_SONAME_FILE:${library}>)
  set(script ${CMAKE_CURRENT_SOURCE_DIR}/symbols.cmake)
  add_test(NAME "packaging: ${library} exports the symbols on its list" COMMAND ${compare} -P ${script})
  add_custom_command(TARGET update-symbols POST_BUILD COMMAND ${compare} -DUPDATE=ON -P ${script})
  add_dependencies(update-symbols ${library})
  string(APPEND shlibs "lib$<TARGET_FILE_BASE_NAME:${library}> $<TARGET_PROPERTY:${library},SOVERSION> "
                       "tutti (>= ${PROJECT_VERSION})\n")

  # A wheel holds a whole copy for each symbolic link. So there the SONAME is the file, and a linker
  # script leads to it.
  if(SKBUILD)
    set_property(TARGET ${library} PROPERTY VERSION)
    set(folder \${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_LIBDIR})
    set(link ${folder}/$<TARGET_LINKER_FILE_NAME:${library}>)
    install(CODE "file(REMOVE \"${link}\")
                  file(WRITE \"${link}\" \"INPUT($<TARGET_SONAME_FILE_NAME:${library}>)\")")
  endif()
endforeach()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The tutti maintainers")
  set(CPACK_PACKAGE_DESCRIPTION "\
Allreduce and its relatives, between processes or threads, on one host or many.
This package has the libraries, their headers, the launcher and the tools.")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libs)
  # The first tells dpkg what a user of the libraries depends on; the second runs ldconfig.
  set(control ${CMAKE_CURRENT_BINARY_DIR})
  file(GENERATE OUTPUT shlibs CONTENT "${shlibs}")
  file(GENERATE OUTPUT triggers CONTENT "activate-noawait ldconfig\n")
  set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${control}/shlibs ${control}/triggers)
  set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_SOURCE_DIR}/dependencies.cmake)
  include(CPack)
endif()
