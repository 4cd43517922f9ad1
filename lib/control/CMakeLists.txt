add_library(tutti_control STATIC
  channel.cpp
  courier.cpp
  dial.cpp
  history.cpp
  launcher_reports.cpp
  lifelines.cpp
  member.cpp
  membership.cpp
  reachability.cpp
  reception.cpp
  roster.cpp
  service.cpp
  switchboard.cpp
  transports.cpp
  waits.cpp
  watch.cpp)
target_link_libraries(tutti_control PUBLIC tutti_agreement tutti_settings PRIVATE PkgConfig::sodium)
