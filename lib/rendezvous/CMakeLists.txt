add_library(tutti_rendezvous STATIC
  callers_store.cpp
  card.cpp
  chair.cpp
  guest.cpp
  host.cpp
  launch.cpp
  rendezvous.cpp
  ticket.cpp
  venue.cpp)
target_link_libraries(tutti_rendezvous PUBLIC tutti_control)
