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

ncclResult_t end_group() {
  if (depth == 0) throw Error(ncclInvalidUsage, "no group has been started");
  if (--depth > 0) return ncclSuccess;
  Group& group = own_group();
  try {
    if (group.error) throw Error(*group.error);
    if (!group.calls.empty()) launch(group.calls);
  } catch (const std::exception&) {
    group.discard();
    throw;
  }
  group.calls.clear();
  return group.tasks.empty() ? ncclSuccess : run_tasks(std::exchange(group.tasks, {}));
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

// The C ABI gives no estimate of a call's time. The group must still end, or later calls would only
// be recorded.
ncclResult_t ncclGroupSimulateEnd(void* /*estimate*/) {
  if (depth > 1) fail_group(__func__, {ncclInvalidUsage, "it is not supported"});
  if (depth > 0 && --depth == 0) own_group().discard();
  return ncclResult_t(report_unsupported(__func__));
}

}  // namespace tutti::nccl
