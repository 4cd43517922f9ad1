#include "python/core/signals.hpp"

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>
#include <utility>

namespace tutti::python {

namespace nb = nanobind;

SignalHandlerState* running_handler = nullptr;

namespace {

constexpr double seconds_between_checks = 0.05;

thread_local const std::atomic<bool>* background_interrupt = nullptr;
// Once a handler has raised: the time at which its exception ends the interrupted wait.
double wait_ends_at = 0;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool is_exiting_with_success() {
  if (PyErr_ExceptionMatches(PyExc_SystemExit) == 0) return false;
  nb::python_error exit;
  const nb::object code = exit.value().attr("code");
  const bool success = code.is_none() || code.equal(nb::int_(0));
  exit.restore();
  return success;
}

// Ending a wait fails the other ranks too. A handler that has used the library is likely to be
// shutting down together with those ranks, so the interrupted call gets time to end by itself.
double seconds_left_after(const SignalHandlerState& handler) {
  if (handler.has_closed && is_exiting_with_success()) return INFINITY;
  return handler.has_closed || handler.has_called ? grace_seconds : 0;
}

// Runs the handlers of pending signals, and says whether an exception should end the wait now.
bool run_handlers() {
  if (!on_main_thread()) return false;
  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  SignalHandlerState handler;
  SignalHandlerState* const outer = std::exchange(running_handler, &handler);
  const bool raised = PyErr_CheckSignals() != 0;
  running_handler = outer;
  if (raised) {
    for (PyObject* replaced : {type, value, traceback}) Py_XDECREF(replaced);
    wait_ends_at = now() + seconds_left_after(handler);
  } else {
    PyErr_Restore(type, value, traceback);
  }
  return PyErr_Occurred() != nullptr && now() >= wait_ends_at;
}

}  // namespace

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    // Before 3.14, an exiting Python ends a daemon thread here by unwinding its stack, which would
    // terminate the process. Later versions park the thread, as this does.
    for (;;) pause();
  }
}

bool on_main_thread() {
  // The thread that forks becomes the child's main thread.
  static thread_local bool is_main = gettid() == getpid();
  [[maybe_unused]] static const int fork_handler =
      pthread_atfork(nullptr, nullptr, [] { is_main = true; });
  return is_main;
}

int is_interrupted(void* /*context*/) {
  if (background_interrupt != nullptr) return *background_interrupt;
  if (!on_main_thread()) return 0;
  const nb::gil_scoped_acquire gil;
  return run_handlers();
}

BackgroundCall::BackgroundCall(std::function<tutti_status()> function) {
  if (in_signal_handler()) running_handler->has_called = true;
  std::packaged_task<Outcome()> task([function = std::move(function), interrupted = interrupted_] {
    background_interrupt = interrupted.get();
    return Outcome::of_last_call(function());
  });
  outcome_ = task.get_future();
  std::thread(std::move(task)).detach();
}

bool BackgroundCall::ends_within(double seconds) const {
  return outcome_.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready;
}

bool BackgroundCall::wait(double seconds) const {
  const double deadline = now() + seconds;
  do {
    const WithoutGil without_gil;
    if (ends_within(std::clamp(deadline - now(), 0.0, seconds_between_checks))) return true;
  } while (!run_handlers() && now() < deadline);
  return false;
}

tutti_status BackgroundCall::join() const {
  if (!wait(INFINITY)) {
    interrupt();
    const WithoutGil without_gil;
    outcome_.wait();
  }
  return outcome().restore();
}

}  // namespace tutti::python
