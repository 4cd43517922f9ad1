#include "python/core/callback_queue.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>

namespace tutti::python {
namespace {

struct Completion {
  uintptr_t token;
  tutti_status status;
  std::string text;
};

struct CallbackQueue {
  std::mutex mutex;
  std::condition_variable not_empty;
  std::deque<Completion> completions;
};

// The queue is never destroyed, because the callback thread still waits on it at exit. A forked
// child has lost that thread, and so gets a new queue with no waiter.
CallbackQueue* queue = new CallbackQueue;
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { queue = new CallbackQueue; });

Completion take() {
  const WithoutGil without_gil;
  std::unique_lock lock(queue->mutex);
  queue->not_empty.wait(lock, [] { return !queue->completions.empty(); });
  Completion completion = std::move(queue->completions.front());
  queue->completions.pop_front();
  return completion;
}

}  // namespace

void enqueue_completion(void* token, tutti_status status, const char* text) {
  {
    const std::lock_guard lock(queue->mutex);
    queue->completions.push_back(
        {reinterpret_cast<uintptr_t>(token), status, status == TUTTI_OK ? "" : text});
  }
  queue->not_empty.notify_one();
}

nb::tuple next_completion() {
  const auto [token, status, text] = take();
  return nb::make_tuple(token, status == TUTTI_OK ? nb::none() : error_for(status, text));
}

}  // namespace tutti::python
