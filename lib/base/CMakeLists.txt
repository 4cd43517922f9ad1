add_library(tutti_base STATIC clock.cpp log.cpp thread.cpp)
target_link_libraries(tutti_base PUBLIC tutti_transports)
