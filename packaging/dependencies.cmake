# CPack runs this on the files of the Debian package, to find the packages that they link with.
# What only a module or libtutti_fused needs is a recommendation, since the rest runs without it.
set(root ${CPACK_TEMPORARY_DIRECTORY})
file(GLOB_RECURSE core ${root}/libtutti.so ${root}/usr/bin/tutti-*)
file(GLOB_RECURSE everything ${root}/*.so ${root}/usr/bin/*)
# NVIDIA's libraries come under many names, or from no package at all.
list(FILTER everything EXCLUDE REGEX "cuda[^/]*$")

# dpkg-shlibdeps wants to be in a source package, and knows a package's root by DEBIAN.
file(WRITE ${CPACK_TOPLEVEL_DIRECTORY}/debian/control "")
file(MAKE_DIRECTORY ${root}/DEBIAN)
execute_process(
  COMMAND dpkg-shlibdeps -O --ignore-missing-info --warnings=0 -dDepends ${core} -dRecommends ${everything}
  WORKING_DIRECTORY ${CPACK_TOPLEVEL_DIRECTORY} OUTPUT_VARIABLE fields COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE ${root}/DEBIAN)

if(fields MATCHES "shlibs:Depends=([^\n]+)")
  set(CPACK_DEBIAN_PACKAGE_DEPENDS ${CMAKE_MATCH_1})
endif()
if(fields MATCHES "shlibs:Recommends=([^\n]+)")
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ${CMAKE_MATCH_1})
endif()
