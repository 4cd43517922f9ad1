// A thread's group. Inside one, calls and tasks are only recorded, and the outermost ncclGroupEnd
// starts them.
#pragma once

#include "compat/nccl/call.hpp"
#include "compat/nccl/task.hpp"

namespace tutti::nccl {

void submit(const Call& call);
ncclResult_t submit(Task task);
// An error inside a group keeps all of it from starting.
void fail_group(const char* function, const Error& error);

// As `guarded`, for the functions that can be part of a group.
template <class Body>
ncclResult_t guarded_in_group(const char* function, const Body& body) {
  return guarded(function, [&] {
    try {
      return body();
    } catch (const std::exception&) {
      fail_group(function, current_error());
      throw;
    }
  });
}

}  // namespace tutti::nccl
