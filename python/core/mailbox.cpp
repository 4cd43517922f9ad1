#include "python/core/mailbox.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>

namespace tutti::python {
namespace {

struct Delivery {
  uintptr_t token;
  tutti_status status;
  std::string text;
};

struct Mailbox {
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<Delivery> deliveries;
};

// Never destroyed, because a thread still waits on it at exit. A forked child has lost that thread
// and needs a mailbox that does not know of it.
Mailbox* mailbox = new Mailbox;
[[maybe_unused]] const int renewal =
    pthread_atfork(nullptr, nullptr, [] { mailbox = new Mailbox; });

Delivery take() {
  const WithoutGil without_gil;
  std::unique_lock lock(mailbox->mutex);
  mailbox->filled.wait(lock, [] { return !mailbox->deliveries.empty(); });
  Delivery delivery = std::move(mailbox->deliveries.front());
  mailbox->deliveries.pop_front();
  return delivery;
}

}  // namespace

void deliver(void* token, tutti_status status, const char* text) {
  {
    const std::lock_guard lock(mailbox->mutex);
    mailbox->deliveries.push_back(
        {reinterpret_cast<uintptr_t>(token), status, status == TUTTI_OK ? "" : text});
  }
  mailbox->filled.notify_one();
}

nb::tuple next_delivery() {
  const auto [token, status, text] = take();
  return nb::make_tuple(token, status == TUTTI_OK ? nb::none() : error_for(status, text));
}

}  // namespace tutti::python
