// A posted operation, as its communicator keeps it whether or not Python holds the handle.
#pragma once

#include <atomic>
#include <functional>

#include "python/core/calls.hpp"

namespace tutti::python {

class Communicator;

enum class Role : uint8_t { collective, send, receive };

// The library's callback tells when an operation ends that nobody may be waiting for. Asking for
// one wakes the progress thread, so a small operation is watched only once its handle is dropped.
class Posted {
 public:
  Posted(Communicator& communicator, uint64_t serial, tutti_work* work, nb::object arrays)
      : owner(communicator), number(serial), handle(work), buffers(std::move(arrays)) {}
  Posted(const Posted&) = delete;
  Posted& operator=(const Posted&) = delete;
  ~Posted() { tutti_work_release(handle); }

  // From now on, the operation's end is recorded, and `release_ended` then tells its owner.
  void watch();
  // Runs action(whether it has succeeded) as the operation ends: before a later one on its lane
  // starts, and before any wait for it returns.
  void on_end(std::function<void(bool)> action);
  // For a thread to which the library has said that the operation is done.
  void record(tutti_status status);

  [[nodiscard]] bool has_ended() const { return ended_; }
  [[nodiscard]] bool has_failed() const { return ended_ && outcome_.status != TUTTI_OK; }
  [[nodiscard]] const Outcome& outcome() const { return outcome_; }

  // The GIL guards these.
  Communicator& owner;
  const uint64_t number;
  tutti_work* const handle;
  nb::object buffers;  // null once they have been released
  Role role = Role::collective;
  bool is_seen = false;  // The program has been given the failure, or has no use for it.

 private:
  static void on_done(void* context, tutti_status status, const char* text);

  bool watched_ = false;
  bool actions_taken_ = false;
  std::vector<std::function<void(bool)>> actions_;
  Outcome outcome_;
  std::atomic<bool> ended_ = false;
};

extern std::atomic<bool> any_has_ended;
// Releases the arrays of watched operations that have ended. That may run any Python code.
void release_ended();
// The interpreter is about to go, so the library's threads must no longer ask it to do that.
void stop_releasing();

}  // namespace tutti::python
