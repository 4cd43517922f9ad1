add_library(tutti_rendezvous STATIC
  callers_store.cpp
  card.cpp
  chair.cpp
  contacts.cpp
  guest.cpp
  host.cpp
  launch.cpp
  launchers.cpp
  mlx_hostfile.cpp
  pmi.cpp
  pmix.cpp
  rejoin.cpp
  relay.cpp
  rendezvous.cpp
  ticket.cpp
  torch_store.cpp
  variables.cpp
  venue.cpp)
target_link_libraries(tutti_rendezvous
  PUBLIC tutti_control
  PRIVATE tutti_topology nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
