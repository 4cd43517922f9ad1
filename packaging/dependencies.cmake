# CPack runs this on the files of the Debian package, to find the packages that they link with.
# What only a transport module needs is a recommendation, since tutti runs without its modules.
set(root ${CPACK_TEMPORARY_DIRECTORY})
file(GLOB_RECURSE modules ${root}/*.so)
list(FILTER modules INCLUDE REGEX "/tutti/[^/]+$")
# NVIDIA's libraries come under many names, or from no package at all.
list(FILTER modules EXCLUDE REGEX "cuda[^/]*$")
file(GLOB_RECURSE libraries ${root}/lib*.so)
file(GLOB programs ${root}/usr/bin/*)

# dpkg-shlibdeps wants to be in a source package, and knows a package's root by DEBIAN.
file(WRITE ${CPACK_TOPLEVEL_DIRECTORY}/debian/control "")
file(MAKE_DIRECTORY ${root}/DEBIAN)
execute_process(
  COMMAND dpkg-shlibdeps -O --ignore-missing-info --warnings=0
          -dDepends ${libraries} ${programs} -dRecommends ${modules}
  WORKING_DIRECTORY ${CPACK_TOPLEVEL_DIRECTORY} OUTPUT_VARIABLE fields COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE ${root}/DEBIAN)

if(fields MATCHES "shlibs:Depends=([^\n]+)")
  set(CPACK_DEBIAN_PACKAGE_DEPENDS ${CMAKE_MATCH_1})
endif()
if(fields MATCHES "shlibs:Recommends=([^\n]+)")
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ${CMAKE_MATCH_1})
endif()
