#include "compat/nccl/group.hpp"

namespace tutti::nccl {
namespace {

struct Group {
  void discard() {
    for (const Task& task : tasks) task.undo();
    calls.clear();
    tasks.clear();
    error.reset();
  }

  std::vector<Call> calls;
  std::vector<Task> tasks;
  std::optional<Error> error;
};

thread_local int depth = 0;

// `kept` is a plain pointer, since a static destructor may start a group after this thread's
// thread_local objects have been destroyed.
Group& own_group() {
  thread_local Group* kept = nullptr;
  if (kept != nullptr) return *kept;
  struct AtThreadExit {
    ~AtThreadExit() { delete std::exchange(kept, nullptr); }
  };
  thread_local const AtThreadExit at_thread_exit;
  return *(kept = new Group);
}

// Returns the group if it is the outermost one. If a call in that has failed, it is discarded.
Group* leave_group() {
  if (depth == 0) throw Error(ncclInvalidUsage, "no group has been started");
  if (--depth > 0) return nullptr;
  Group& group = own_group();
  if (!group.error) return &group;
  const Error error = *group.error;
  group.discard();
  throw Error(error);
}

ncclResult_t end_group() {
  Group* const group = leave_group();
  if (group == nullptr) return ncclSuccess;
  try {
    if (!group->calls.empty()) launch(group->calls);
  } catch (const std::exception&) {
    group->discard();
    throw;
  }
  group->calls.clear();
  return group->tasks.empty() ? ncclSuccess : run_tasks(std::exchange(group->tasks, {}));
}

}  // namespace

void submit(const Call& call) { depth == 0 ? launch(call) : own_group().calls.push_back(call); }

ncclResult_t submit(Task task) {
  if (depth == 0) return run_tasks({std::move(task)});
  own_group().tasks.push_back(std::move(task));
  return ncclSuccess;
}

void fail_group(const char* function, const Error& error) {
  if (depth == 0 || own_group().error) return;
  own_group().error.emplace(
      error.result,
      fmt::format("the group was not started, since {} failed: {}", function, error.what()));
}

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return guarded(__func__, end_group); }

// The C ABI gives no estimate of a call's time. PyTorch's compiler then uses a model of its own,
// but only if this call succeeds.
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* estimate) {
  return guarded(__func__, [&] {
    if (Group* const group = leave_group()) group->discard();
    if (required(estimate, "simInfo").magic != estimate_magic)
      refuse("simInfo was not made with NCCL_SIM_INFO_INITIALIZER");
    estimate->estimatedTime = no_estimate;
  });
}

}  // namespace tutti::nccl
