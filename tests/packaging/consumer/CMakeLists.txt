# A user's project, which finds an installed tutti. It enables no C++, which tutti must not ask of it.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES C)

find_package(tutti 0.1 REQUIRED)
add_executable(first first.c)
target_link_libraries(first PRIVATE tutti::tutti)

if(TARGET tutti::fused)
  add_executable(product product.c)
  target_link_libraries(product PRIVATE tutti::fused)
endif()
