#include "python/core/callback_queue.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>

namespace tutti::python {
namespace {

struct CallbackQueue {
  std::mutex mutex;
  std::condition_variable not_empty;
  std::deque<uintptr_t> tokens;
};

// The queue is never destroyed, because the callback thread still waits on it at exit. A forked
// child has lost that thread, and so gets a new queue with no waiter.
CallbackQueue* queue = new CallbackQueue;
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { queue = new CallbackQueue; });

}  // namespace

void enqueue_completion(void* token, tutti_status /*status*/, const char* /*text*/) {
  {
    const std::lock_guard lock(queue->mutex);
    queue->tokens.push_back(reinterpret_cast<uintptr_t>(token));
  }
  queue->not_empty.notify_one();
}

uintptr_t next_completion() {
  const WithoutGil without_gil;
  std::unique_lock lock(queue->mutex);
  queue->not_empty.wait(lock, [] { return !queue->tokens.empty(); });
  const uintptr_t token = queue->tokens.front();
  queue->tokens.pop_front();
  return token;
}

}  // namespace tutti::python
