# tutti_layer(FOLDER target...): the static library tutti_FOLDER, of all the sources in that folder.
function(tutti_layer folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(tutti_${folder} STATIC ${sources})
  target_link_libraries(tutti_${folder} PUBLIC ${ARGN})
endfunction()

# A layer uses only those before it in this list. tests/layers.py checks the includes.
tutti_layer(os tutti_internal OpenSSL::SSL)
add_subdirectory(reduce)
tutti_layer(topology tutti_os)
tutti_layer(modules tutti_transports ${CMAKE_DL_LIBS})
tutti_layer(settings tutti_modules tutti_algorithms nlohmann_json::nlohmann_json)
tutti_layer(control tutti_settings PkgConfig::sodium)
tutti_layer(membership tutti_control)
tutti_layer(bootstrap tutti_membership tutti_topology)
tutti_layer(engine tutti_membership tutti_reduce)
tutti_layer(host tutti_engine)
tutti_layer(communicator tutti_host tutti_bootstrap)
tutti_layer(gpu tutti_communicator)
add_subdirectory(api)

target_link_libraries(tutti_topology PRIVATE PkgConfig::hwloc)
target_compile_definitions(tutti_modules PRIVATE TUTTI_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
# No data passes through these layers, and full optimisation would double the time to build them.
foreach(layer topology settings control membership bootstrap)
  target_compile_options(tutti_${layer} PRIVATE ${tutti_quick_to_compile})
endforeach()
