find_package(CLI11 2.1 REQUIRED)

add_executable(tutti-info job.cpp machine.cpp main.cpp plan.cpp table.cpp)
target_link_libraries(tutti-info PRIVATE tutti_control tutti_gpu tutti_reduce tutti_topology CLI11::CLI11)
target_compile_definitions(tutti-info PRIVATE TUTTI_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and optimising CLI11 would treble the time to build.
target_compile_options(tutti-info PRIVATE -O0)
install(TARGETS tutti-info)
