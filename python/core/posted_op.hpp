// A posted operation, which its communicator keeps whether or not Python holds the handle.
#pragma once

#include <atomic>
#include <functional>

#include "python/core/calls.hpp"

namespace tutti::python {

class Communicator;

enum class OpKind : uint8_t { collective, send, receive };

// An operation that no thread waits for needs the library's callback to report its end. Registering
// that callback wakes the progress thread, so a small operation is watched only once its handle is
// dropped.
class PostedOp {
 public:
  PostedOp(Communicator& communicator, uint64_t serial, tutti_work* work, nb::object arrays)
      : owner(communicator), number(serial), handle(work), buffers(std::move(arrays)) {}
  PostedOp(const PostedOp&) = delete;
  PostedOp& operator=(const PostedOp&) = delete;
  ~PostedOp() { tutti_work_release(handle); }

  // Registers the callback, which records the outcome and queues the operation for `release_ended`.
  void watch();
  // Runs action(whether it has succeeded) as the operation ends: before a later one on its lane
  // starts, and before any wait for it returns.
  void on_end(std::function<void(bool)> action);
  // Records the outcome, once the library has told this thread that the operation is done.
  void record(tutti_status status);

  [[nodiscard]] bool has_ended() const { return ended_; }
  [[nodiscard]] bool has_failed() const { return ended_ && outcome_.status != TUTTI_OK; }
  [[nodiscard]] const Outcome& outcome() const { return outcome_; }

  // The GIL guards the members below.
  Communicator& owner;
  const uint64_t number;
  tutti_work* const handle;
  nb::object buffers;  // null once they have been released
  OpKind kind = OpKind::collective;
  bool is_seen = false;      // The program has been given the failure, or has no use for it.
  bool is_captured = false;  // It ended as it went into a CUDA graph, and no replay reports to it.
  bool is_left_on_stream = false;  // Only a stream may ever wait for it.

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
// The interpreter is about to be finalized, so the library's threads must stop scheduling
// `release_ended`.
void stop_releasing();

}  // namespace tutti::python
