cmake_minimum_required(VERSION 3.25)
project(tutti VERSION 0.1.0 DESCRIPTION "A collective communication runtime" LANGUAGES C CXX)

option(TUTTI_BUILD_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
set(TUTTI_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of a file's time in the compiler and the linter goes to the standard headers, so a target's
# files are compiled as one. Names in unnamed namespaces must therefore differ within a target.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile the files of each target as one")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# The build tree is laid out like an installed one.
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Where libraries are installed")
include(GNUInstallDirs)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")

# Results must not depend on whether the CPU can fuse a multiply and an add.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off)
# Recent versions of clang object to the inside of libstdc++ 12's stable_sort.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-deprecated-declarations>)
# The optimisation of code through which no data passes.
set(tutti_quick_to_compile -O1)
if(TUTTI_SANITIZE)
  set(tutti_quick_to_compile -O0)
  # ThreadSanitizer cannot see fences, but the only one orders reads of another process.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_compile_options(-fsanitize=${TUTTI_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TUTTI_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc>=2.4)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)

# What every internal part is compiled with. Includes are written from the project's root.
add_library(tutti_internal INTERFACE)
target_include_directories(tutti_internal INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tutti_internal INTERFACE fmt::fmt Threads::Threads)

add_subdirectory(algorithms)
add_subdirectory(transports)
add_subdirectory(lib)
add_subdirectory(fused)
add_subdirectory(compat)
add_subdirectory(tools)
add_subdirectory(perf)
if(SKBUILD)
  add_subdirectory(python)
endif()
if(TUTTI_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
add_subdirectory(packaging)

# Says which optional parts this build lacks, and what each needs.
function(tutti_optional target what needs)
  if(NOT TARGET ${target})
    message(STATUS "Left out: ${what}, which needs ${needs}")
  endif()
endfunction()
tutti_optional(tutti_verbs "the verbs transport" "libibverbs 1.13")
tutti_optional(tutti_ucx "the UCX transport" "UCX 1.13")
tutti_optional(tutti_cuda_ipc "CUDA memory" "the CUDA Toolkit 12.4")
tutti_optional(tutti_fused "libtutti_fused" "oneDNN and OpenMP")
tutti_optional(tutti_fused_cuda "the fused product on CUDA memory" "libtutti_fused, the CUDA Toolkit and cuBLASLt")
tutti_optional(_core "the Python package" "a build through `pip install`")
