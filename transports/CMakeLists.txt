add_library(tutti_transports STATIC
  descriptor.cpp
  socket.cpp
  shm/heap.cpp
  shm/mapping.cpp
  shm/shm.cpp
  tcp/tcp.cpp)
target_link_libraries(tutti_transports PUBLIC tutti_internal)
