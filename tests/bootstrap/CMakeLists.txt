add_executable(member member.cpp)
target_link_libraries(member PRIVATE tutti tutti_internal)

tutti_test(launchers SOURCES launchers_test.cpp LIBRARIES tutti_test_program tutti_test_support)
target_compile_options(launchers_test PRIVATE -O0)
add_dependencies(launchers_test member)

tutti_test(bootstrap
  SOURCES addresses_test.cpp choices_test.cpp root_test.cpp unique_id_test.cpp variables_test.cpp
  LIBRARIES tutti_test_program tutti_test_support tutti_bootstrap PkgConfig::sodium)
target_compile_options(bootstrap_test PRIVATE -O0)
add_dependencies(bootstrap_test member)

tutti_test(topology SOURCES topology_test.cpp LIBRARIES tutti_control tutti_topology)
target_compile_options(topology_test PRIVATE -O0)
