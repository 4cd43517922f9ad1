add_library(tutti_algorithms STATIC builder.cpp direct.cpp planner.cpp)
target_link_libraries(tutti_algorithms PUBLIC tutti_internal)
