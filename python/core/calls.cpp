#include "python/core/calls.hpp"

#include <unistd.h>

namespace tutti::python {
namespace {

thread_local bool handling_signals = false;

// An exception stays set on the thread until `check` finds it.
int run_signal_handlers(void* /*context*/) {
  if (gettid() != getpid()) return 0;  // only the main thread has any
  const nb::gil_scoped_acquire gil;
  const bool nested = std::exchange(handling_signals, true);
  const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  handling_signals = nested;
  return raised;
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

nb::object error_for(tutti_status status, const std::string& text) {
  const nb::object type =
      nb::module_::import_("tutti._errors").attr("BY_STATUS")[nb::int_(+status)];
  return type(nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace"));
}

void fail(tutti_status status, const std::string& text) {
  const nb::object error = error_for(status, text);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

bool in_signal_handler() { return handling_signals; }

const char* whole(const std::string& text, const char* what) {
  if (text.find('\0') == std::string::npos) return text.c_str();
  fail(TUTTI_INVALID_ARGUMENT, std::string(what) + " holds a zero byte");
}

Config make_config(const Settings& settings) {
  tutti_config* created = nullptr;
  check(tutti_config_create(&created));
  Config config(created, tutti_config_destroy);
  check(tutti_config_set_interrupt(created, run_signal_handlers, nullptr));
  for (const auto& [key, value] : settings) {
    check(tutti_config_set(created, whole(key, "a setting's key"), whole(value, key.c_str())));
  }
  return config;
}

}  // namespace tutti::python
