add_library(tutti_topology STATIC topology.cpp)
target_link_libraries(tutti_topology PUBLIC tutti_base PRIVATE PkgConfig::hwloc)
