// How a failure becomes a result of NCCL's, and the text of ncclGetLastError.
#pragma once

#include <fmt/format.h>
#include <tutti/tutti.h>

#include <stdexcept>

#include "compat/nccl/nccl.hpp"

namespace tutti::nccl {

struct Error : std::runtime_error {
  Error(ncclResult_t its_result, const std::string& text, bool has_failed = false)
      : runtime_error(text), result(its_result), is_comm_failure(has_failed) {}

  ncclResult_t result;
  // A communicator has failed, where any other error has only kept a call from being made.
  bool is_comm_failure;
};

// The error of the call of tutti's that has just returned `status` to this thread.
Error error_of(tutti_status status);
// The exception in flight.
Error current_error();

inline void check(tutti_status status) {
  if (status != TUTTI_OK) throw error_of(status);
}

template <class... Values>
[[noreturn]] void refuse(fmt::format_string<Values...> text, Values&&... values) {
  throw Error(ncclInvalidArgument, fmt::format(text, std::forward<Values>(values)...));
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) refuse("{} is null", name);
  return *pointer;
}

// Keeps the error for ncclGetLastError. It is logged too, unless tutti has logged it.
ncclResult_t report(const char* function, const Error& error);

// Runs the body of one of NCCL's functions, which returns a result or nothing.
template <class Body>
ncclResult_t guarded(const char* function, const Body& body) try {
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return ncclSuccess;
  } else {
    return body();
  }
} catch (const std::exception&) {
  return report(function, current_error());
}

}  // namespace tutti::nccl
