tutti_test(conformance
  SOURCES conformance_test.cpp ends.cpp
  LIBRARIES tutti_test_support tutti_control)

tutti_test(links
  SOURCES descriptors_test.cpp frames_test.cpp identity_test.cpp keepalive_test.cpp privacy_test.cpp
          tls_test.cpp
  LIBRARIES tutti_test_support tutti_test_program tutti_membership)
target_compile_options(links_test PRIVATE -O0)

foreach(name faulty stale)
  add_library(${name}_module MODULE faulty.cpp)
  target_include_directories(${name}_module PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(${name}_module PRIVATE -O0)
  set_target_properties(${name}_module PROPERTIES
    OUTPUT_NAME ${name} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()
target_compile_definitions(stale_module PRIVATE INTERFACE_VERSION=0)

tutti_test(modules SOURCES modules_test.cpp LIBRARIES tutti_test_support tutti_control)
add_dependencies(modules_test faulty_module stale_module)
target_compile_options(modules_test PRIVATE -O0)
target_compile_definitions(modules_test PRIVATE
  FAULTY_MODULE="$<TARGET_FILE:faulty_module>"
  STALE_MODULE="$<TARGET_FILE:stale_module>"
  TUTTI_LIBRARY="$<TARGET_FILE:tutti>")

# This target is never built: it puts the example in compile_commands.json for the linter.
add_library(example_transport OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/transport/unix.cpp)
target_link_libraries(example_transport PRIVATE tutti_internal)

if(NOT TUTTI_SANITIZE)
  add_test(NAME "modules: the example builds outside the tree, loads by name, and conforms"
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/example.sh
            ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER})
  add_test(NAME "modules: libtutti needs neither libibverbs nor UCX"
    COMMAND sh -c "needs=$(ldd \"$0\") && ! echo \"$needs\" | grep -E 'libibverbs|libuc[pstm]'"
            $<TARGET_FILE:tutti>)
endif()
