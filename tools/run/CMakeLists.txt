add_executable(tutti-run address.cpp agent.cpp allocation.cpp connect.cpp console.cpp cores.cpp
                         environment.cpp hostfile.cpp launcher.cpp main.cpp message_stream.cpp
                         options.cpp placement.cpp process.cpp system.cpp)
target_link_libraries(tutti-run PRIVATE tutti_internal PkgConfig::hwloc
                                        nlohmann_json::nlohmann_json)
target_compile_definitions(tutti-run PRIVATE TUTTI_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and optimising the header-only libraries would treble the time to build.
target_compile_options(tutti-run PRIVATE -O0)
install(TARGETS tutti-run)
