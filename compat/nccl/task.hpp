// A task is an init, split, shrink, finalize, destroy or abort. Each may wait for other ranks, so a
// group's tasks run side by side, and a non-blocking communicator's run in the background.
#pragma once

#include <functional>

#include "compat/nccl/comm.hpp"
#include "compat/nccl/settings.hpp"

namespace tutti::nccl {

struct Task {
  const char* function;
  Comm* subject = nullptr;    // The communicator that the call was made on, if any.
  Comm* made = nullptr;       // The one that it makes, if any.
  ncclComm_t* out = nullptr;  // Where the program has the handle of that one.
  bool blocks = true;
  std::function<void()> body;

  // Takes back the communicator that a task was to make.
  void undo() const;
};

// Returns ncclInProgress if some task does not block. Throws the first error of those that do.
ncclResult_t run_tasks(std::vector<Task> tasks);

// Lets ncclCommAbort end the waits of tasks on the communicators that are made with this config.
void allow_abort(const Config& config);

}  // namespace tutti::nccl
