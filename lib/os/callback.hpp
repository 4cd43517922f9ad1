// What a thread knows while it runs one of the user's callbacks. A call that blocked there could
// wait for the very thread that it is on, so it is refused.
#pragma once

#include <atomic>
#include <utility>

#include "lib/os/log.hpp"

namespace tutti {

// What tutti_last_error and its relatives give on this thread, or null.
inline thread_local const Failure* last_error = nullptr;

class CallbackScope {
 public:
  CallbackScope() {
    ++on_this_thread;
    on_all_threads.fetch_add(1, std::memory_order_relaxed);
  }
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;
  ~CallbackScope() {
    on_all_threads.fetch_sub(1, std::memory_order_relaxed);
    --on_this_thread;
  }

  // A shared library reaches a thread_local through a call, which most checks are spared.
  static bool is_active() {
    return on_all_threads.load(std::memory_order_relaxed) > 0 && on_this_thread > 0;
  }

 private:
  alignas(64) static inline std::atomic<int> on_all_threads = 0;
  static inline thread_local int on_this_thread = 0;
};

// Inside the callback, the failure is the thread's last error. Null means success.
inline void call_back(tutti_callback callback, void* context, const Failure* failure) {
  const CallbackScope scope;
  if (failure == nullptr) return callback(context, TUTTI_OK, "");
  const Failure* before = std::exchange(last_error, failure);
  callback(context, failure->status(), failure->what());
  last_error = before;
}

inline void refuse_in_callback() {
  if (CallbackScope::is_active()) [[unlikely]] {
    refuse("a callback must not block; take a work handle, or leave the call to another thread");
  }
}

}  // namespace tutti
