add_library(tutti_algorithms STATIC
  builder.cpp catalogue.cpp describe.cpp direct.cpp halving.cpp hierarchical.cpp
  layout.cpp model.cpp planner.cpp renumber.cpp ring.cpp team.cpp tree.cpp)
target_link_libraries(tutti_algorithms PUBLIC tutti_internal)
