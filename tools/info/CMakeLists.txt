find_package(CLI11 2.1 REQUIRED)

# The pure functions, which tests call with clusters that they make up.
add_library(tutti_info_report STATIC
  cluster/judge.cpp cluster/print.cpp cluster/survey.cpp table.cpp)
target_link_libraries(tutti_info_report PUBLIC tutti_os PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(tutti_info_report PRIVATE -O0)

add_executable(tutti-info
  cluster/check.cpp cluster/measure.cpp cluster/profile.cpp cluster/route.cpp
  job.cpp machine.cpp main.cpp plan.cpp)
target_link_libraries(tutti-info PRIVATE
  tutti_info_report tutti_control tutti_gpu tutti_reduce tutti_topology CLI11::CLI11)
target_compile_definitions(tutti-info PRIVATE TUTTI_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and optimising CLI11 would treble the time to build.
target_compile_options(tutti-info PRIVATE -O0)
install(TARGETS tutti-info)
