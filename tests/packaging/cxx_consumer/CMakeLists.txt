# A user's project in C++, with the manual's lines and nothing more.
cmake_minimum_required(VERSION 3.25)
project(cxx_consumer LANGUAGES CXX)

find_package(tutti 0.1 REQUIRED)
add_executable(threads threads.cpp)
target_link_libraries(threads PRIVATE tutti::tutti)
