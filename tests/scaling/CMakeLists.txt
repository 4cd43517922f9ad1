tutti_test(scaling SOURCES channels_test.cpp long_links_test.cpp methods_test.cpp
           LIBRARIES tutti_test_support)
target_compile_options(scaling_test PRIVATE -O0)

tutti_test(cores SOURCES cores_test.cpp pipeline_test.cpp search_test.cpp
           LIBRARIES tutti_host tutti_topology tutti_test_program)
target_compile_options(cores_test PRIVATE -O0)
