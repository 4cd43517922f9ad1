# A project of its own. It needs tutti's installed headers, and none of its libraries:
#
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX -DCMAKE_INSTALL_PREFIX=PREFIX
#   cmake --build build --target install
#   TUTTI_TRANSPORTS=unix tutti-run -n 2 allreduce_perf
cmake_minimum_required(VERSION 3.25)
project(tutti_unix_transport LANGUAGES CXX)

find_path(TUTTI_INCLUDE_DIR tutti/module.hpp REQUIRED)
add_library(unix MODULE unix.cpp)
target_compile_features(unix PRIVATE cxx_std_20)
target_include_directories(unix PRIVATE ${TUTTI_INCLUDE_DIR})
set_target_properties(unix PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
install(TARGETS unix DESTINATION lib/tutti)
