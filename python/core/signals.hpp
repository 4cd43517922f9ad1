// Python's signal handlers run inside the library's interrupt callback, so that Ctrl-C can end a
// wait. The library refuses blocking calls there, so a handler's own calls go to another thread.
#pragma once

#include <Python.h>
#include <tutti/tutti.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <string>

namespace tutti::python {

// How long a program that is ending with an error still waits for work that may be about to end.
inline constexpr double grace_seconds = 2;

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* thread_;
};

// A status with the details of its failure, which can be kept or passed to another thread.
struct Outcome {
  // The outcome of the call that has just returned `status` to this thread.
  static Outcome of_last_call(tutti_status status) {
    if (status == TUTTI_OK) return {};
    return {status, tutti_last_error(), tutti_last_error_rank()};
  }
  // Makes the failure this thread's last error, and returns its status.
  [[nodiscard]] tutti_status restore() const {
    if (status != TUTTI_OK) tutti_set_last_failure(text.c_str(), rank, 0);
    return status;
  }

  tutti_status status = TUTTI_OK;
  std::string text;
  int rank = -1;  // the rank that the failure blames
};

// A call of the library on a thread of its own, which never takes the GIL.
class BackgroundCall {
 public:
  explicit BackgroundCall(std::function<tutti_status()> function);

  // Whether the call has ended within `seconds`. Runs signal handlers meanwhile, and gives up, with
  // the exception set, if one raises.
  [[nodiscard]] bool wait(double seconds) const;
  // As `wait`, but runs no handlers and needs no GIL.
  [[nodiscard]] bool ends_within(double seconds) const;
  // Makes the call's interrupt callback end its waits.
  void interrupt() const { *interrupted_ = true; }
  // Waits for the end, and interrupts the call if a handler raises. Sets tutti_last_error.
  [[nodiscard]] tutti_status join() const;
  [[nodiscard]] const Outcome& outcome() const { return outcome_.get(); }

 private:
  std::shared_ptr<std::atomic<bool>> interrupted_ = std::make_shared<std::atomic<bool>>(false);
  std::shared_future<Outcome> outcome_;
};

// A tutti_interrupt_callback. A handler's exception stays set on the thread until `check` finds it.
int is_interrupted(void* context);

// What the running signal handler has done so far. The GIL guards this state.
struct SignalHandlerState {
  bool has_called = false;  // It has called the library.
  bool has_closed = false;  // It has closed the group in which the interrupted call waits.
};
extern SignalHandlerState* running_handler;

bool on_main_thread();
// Whether this thread is running a signal handler from inside a wait.
inline bool in_signal_handler() { return running_handler != nullptr && on_main_thread(); }

}  // namespace tutti::python
