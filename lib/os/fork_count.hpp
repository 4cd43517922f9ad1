// For modules, which do not share the library's `fork_generation`.
#pragma once

#include <pthread.h>

#include <atomic>

namespace tutti {

// Grows by one in the child of each fork after the first call. A process id would not tell a child
// from its parent, since both may be process 1 of their namespaces.
inline int fork_count() {
  static std::atomic<int> count;
  [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count;
}

}  // namespace tutti
