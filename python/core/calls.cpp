#include "python/core/calls.hpp"

namespace tutti::python {

nb::object error_for(const Outcome& failure) {
  const auto& [status, text, rank] = failure;
  const nb::object type =
      nb::module_::import_("tutti._errors").attr("BY_STATUS")[nb::int_(+status)];
  nb::object error = type(nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace"));
  if (rank >= 0) error.attr("rank") = rank;
  return error;
}

void fail(const Outcome& failure) {
  const nb::object error = error_for(failure);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

const char* c_string(const std::string& text, const char* what) {
  if (text.find('\0') == std::string::npos) return text.c_str();
  fail(TUTTI_INVALID_ARGUMENT, std::string(what) + " holds a zero byte");
}

Config make_config(const Settings& settings) {
  tutti_config* created = nullptr;
  check(tutti_config_create(&created));
  Config config(created, tutti_config_destroy);
  check(tutti_config_set_interrupt(created, is_interrupted, nullptr));
  for (const auto& [key, value] : settings) {
    check(
        tutti_config_set(created, c_string(key, "a setting's key"), c_string(value, key.c_str())));
  }
  return config;
}

}  // namespace tutti::python
