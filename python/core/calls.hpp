// How Python calls the library: without the GIL, open to Ctrl-C, and with failures as exceptions.
#pragma once

#include <nanobind/nanobind.h>
#include <tutti/tutti.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "python/core/signals.hpp"

namespace tutti::python {

namespace nb = nanobind;

// The tutti.Error for a failure.
nb::object error_for(const Outcome& failure);
[[noreturn]] void fail(const Outcome& failure);
[[noreturn]] inline void fail(tutti_status status, const std::string& text) {
  fail({status, text});
}

// Raises what a signal handler raised during the call, or else the call's own failure.
inline void check(tutti_status status) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (status != TUTTI_OK) fail(Outcome::of_last_call(status));
}

// Even a call that does not wait gives up the GIL, because the main thread may need the GIL, to run
// signal handlers, in the middle of a call that this one has to follow.
template <class Function>
tutti_status call_without_gil(Function&& function) {
  if (in_signal_handler()) [[unlikely]] {
    return BackgroundCall(std::ref(function)).join();
  }
  const WithoutGil without_gil;
  return function();
}

// Returns text.c_str(), and raises if a zero byte would cut the text short.
const char* c_string(const std::string& text, const char* what);

using Settings = std::vector<std::pair<std::string, std::string>>;
using Config = std::unique_ptr<tutti_config, decltype(&tutti_config_destroy)>;

// A config whose waits run Python's signal handlers, and end if one of them raises.
Config make_config(const Settings& settings);

}  // namespace tutti::python
