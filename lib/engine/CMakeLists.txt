add_library(tutti_engine STATIC
  collectives.cpp
  communicator.cpp
  conversation.cpp
  envelope.cpp
  executor.cpp
  fusion.cpp
  lane.cpp
  links.cpp
  messages.cpp
  repertoire.cpp
  split.cpp
  work.cpp)
target_link_libraries(tutti_engine PUBLIC tutti_control tutti_reduce)
