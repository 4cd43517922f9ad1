add_library(tutti_engine STATIC
  collectives.cpp
  communicator.cpp
  conversation.cpp
  conversation_reset.cpp
  delivery.cpp
  envelope.cpp
  executor.cpp
  fusion.cpp
  lane.cpp
  links.cpp
  messages.cpp
  recipe.cpp
  repertoire.cpp
  routine.cpp
  shrink.cpp
  split.cpp
  survival.cpp
  trace.cpp
  work.cpp)
target_link_libraries(tutti_engine
  PUBLIC tutti_control tutti_reduce
  PRIVATE tutti_rendezvous nlohmann_json::nlohmann_json)
