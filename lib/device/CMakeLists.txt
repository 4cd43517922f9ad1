add_library(tutti_device STATIC
  board.cpp
  calls.cpp
  circle.cpp
  device.cpp
  layout.cpp
  loans.cpp
  parcels.cpp
  relay.cpp
  schedules.cpp
  script.cpp)
target_link_libraries(tutti_device PUBLIC tutti_engine)
