# The stand-in has a folder of its own. Only a program that links it, or that has the folder in
# LD_LIBRARY_PATH, finds it in place of the driver.
add_library(tutti_cuda_stand_in SHARED
  captures.cpp contexts.cpp events.cpp graphs.cpp kernels.cpp memory.cpp replays.cpp streams.cpp
  versions.cpp)
# The kernels take most of the time to compile, so the other files are built beside them.
set_source_files_properties(kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(tutti_cuda_stand_in PUBLIC tutti_internal)
target_include_directories(tutti_cuda_stand_in SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(tutti_cuda_stand_in PRIVATE -O1)
set_target_properties(tutti_cuda_stand_in PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/stand_in)
