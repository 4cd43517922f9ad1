// The library's own threads, and sleeping on descriptors.
#pragma once

#include <poll.h>

#include <functional>
#include <span>
#include <thread>

namespace tutti {

// The thread takes none of the process's signals. With no `cpus`, it runs where its creator may.
std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body);

// Sleeps until an entry fires, a signal comes, or `seconds` have passed.
void poll_for(std::span<pollfd> entries, double seconds);

}  // namespace tutti
