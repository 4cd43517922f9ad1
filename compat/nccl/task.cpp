#include "compat/nccl/task.hpp"

#include <algorithm>
#include <csignal>
#include <thread>

#include "compat/nccl/abi.hpp"
#include "compat/nccl/log.hpp"

namespace tutti::nccl {
namespace {

thread_local const Task* running_task = nullptr;

// The tasks of a group that have one subject, which keep their order.
struct Chain {
  [[nodiscard]] bool blocks() const { return std::ranges::any_of(tasks, &Task::blocks); }

  // `cause` is given if the tasks cannot be run.
  void run(const std::optional<Error>& cause = {}) {
    for (const Task& task : tasks) {
      const std::optional<Error> error = cause ? cause : attempt(task);
      if (!first_error) first_error = error;
      // A blocking call returns its error, so the subject need not keep it.
      if (task.made != nullptr) task.made->end_task(error);
      if (task.subject != nullptr) task.subject->end_task(task.blocks ? std::nullopt : error);
      if (error && task.blocks) task.undo();
    }
  }

  // The cause is logged here, since tutti logs no failure of an init.
  static std::optional<Error> attempt(const Task& task) {
    std::optional<Error> error;
    running_task = &task;
    try {
      task.body();
    } catch (const std::exception&) {
      error = current_error();
      error->is_comm_failure = true;
      log(Level::error, fmt::format("{}: {}", task.function, error->what()));
    }
    running_task = nullptr;
    return error;
  }

  std::vector<Task> tasks;
  std::optional<Error> first_error;
};

// The thread takes none of the process's signals.
std::thread start(const std::shared_ptr<Chain>& chain) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread;
  try {
    thread = std::thread([chain] { chain->run(); });
  } catch (const std::exception&) {
    chain->run(current_error());
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

std::vector<std::shared_ptr<Chain>> chains_of(std::vector<Task> tasks) {
  std::vector<std::shared_ptr<Chain>> chains;
  for (Task& task : tasks) {
    auto found = std::ranges::find_if(chains, [&](const auto& chain) {
      return task.subject != nullptr && chain->tasks.front().subject == task.subject;
    });
    if (found == chains.end()) found = chains.insert(found, std::make_shared<Chain>());
    (*found)->tasks.push_back(std::move(task));
  }
  return chains;
}

}  // namespace

void Task::undo() const {
  if (made == nullptr) return;
  *out = nullptr;
  made->retire();
}

ncclResult_t run_tasks(std::vector<Task> tasks) {
  for (const Task& task : tasks) {
    if (task.subject != nullptr) task.subject->await_tasks();
  }
  for (const Task& task : tasks) {
    if (task.made != nullptr) task.made->begin_task();
    if (task.subject != nullptr) task.subject->begin_task();
  }
  const std::vector<std::shared_ptr<Chain>> chains = chains_of(std::move(tasks));
  ncclResult_t result = ncclSuccess;
  std::vector<std::thread> threads;
  for (const std::shared_ptr<Chain>& chain : chains) {
    if (!chain->blocks()) {
      if (std::thread thread = start(chain); thread.joinable()) thread.detach();
      result = ncclInProgress;
    } else if (chain == chains.back()) {
      chain->run();
    } else if (std::thread thread = start(chain); thread.joinable()) {
      threads.push_back(std::move(thread));
    }
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::shared_ptr<Chain>& chain : chains) {
    if (chain->blocks() && chain->first_error) throw Error(*chain->first_error);
  }
  return result;
}

// tutti asks on the thread that waits, and the ranks of ncclCommInitAll share one config.
void allow_abort(const Config& config) {
  const auto should_give_up = [](void* /*context*/) -> int {
    const auto gives_up = [](Comm* comm) { return comm != nullptr && comm->give_up_if_due(); };
    return running_task != nullptr &&
           (gives_up(running_task->subject) || gives_up(running_task->made));
  };
  check(abi().config_set_interrupt(config.get(), should_give_up, nullptr));
}

}  // namespace tutti::nccl
