// What every function of the C ABI does: it checks its pointers, and turns an exception into a
// status.
#pragma once

#include <tutti/tutti.h>

#include <algorithm>

#include "lib/os/callback.hpp"

namespace tutti {

// Keeps the exception in flight as this thread's last error.
tutti_status remember_failure() noexcept;

// The unwinding of a cancelled thread is no std::exception, and passes through.
template <class Body>
tutti_status guarded(const Body& body) {
  try {
    body();
    return TUTTI_OK;
  } catch (const std::exception&) {
    return remember_failure();
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) refuse("{} is null", name);
  return *pointer;
}

inline void write_value(const std::string& text, char* value, size_t capacity) {
  if (text.size() >= capacity) {
    refuse("capacity is {}, but the value needs {} bytes", capacity, text.size() + 1);
  }
  std::copy_n(text.c_str(), text.size() + 1, &required(value, "value"));
}

}  // namespace tutti
