// Starting and ending processes.
#include "tools/run/process.hpp"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>

#include "tools/run/system.hpp"

namespace tutti::run {
namespace {

// Only a child can be waited for, and its id cannot be reused until it is reaped.
bool has_child(idtype_t type, pid_t pid) {
  siginfo_t info;
  return waitid(type, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

// Returns the children that were signalled.
std::vector<pid_t> kill_children(pid_t session) {
  std::vector<pid_t> killed;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const pid_t pid = std::atoi(entry.path().filename().c_str());
    if (pid > 0 && has_child(P_PID, pid) && (session == 0 || getsid(pid) == session) &&
        kill(pid, SIGKILL) == 0) {
      killed.push_back(pid);
    }
  }
  return killed;
}

}  // namespace

pid_t spawn(const std::vector<std::string>& command, const std::array<int, 3>& streams,
            const std::function<void()>& prepare) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);

  Pipe failure = make_pipe();  // exec closes it; otherwise it carries errno
  const pid_t parent = getpid();
  const pid_t child = check(fork(), "cannot start a process (see ulimit -u)");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    for (int stream = 0; stream < 3; ++stream) dup2(streams[stream], stream);
    prepare();
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    execvp(arguments[0], arguments.data());
    const int error = errno;
    execv(arguments[0], arguments.data());  // as mpirun does, look in the working directory too
    _exit(write(failure.writer.get(), &error, sizeof error) < 0 ? 127 : 1);
  }
  failure.writer = Descriptor();
  int error = 0;
  if (read(failure.reader.get(), &error, sizeof error) > 0) {
    waitpid(child, nullptr, 0);
    throw CannotRun(error, std::generic_category(), fmt::format("cannot run '{}'", command[0]));
  }
  return child;
}

int reap_within(pid_t pid, std::chrono::milliseconds limit) {
  constexpr std::chrono::milliseconds pause(1);
  int status = 0;
  for (; waitpid(pid, &status, WNOHANG) == 0; limit -= pause) {
    if (limit.count() == 0) kill(pid, SIGKILL);
    std::this_thread::sleep_for(pause);
  }
  return status;
}

void adopt_orphans() { check(prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot become a subreaper"); }

void kill_descendants(pid_t session) {
  // When a child dies, its own children become children of this process.
  while (has_child(P_ALL, 0)) {
    const std::vector<pid_t> killed = kill_children(session);
    if (killed.empty()) return;
    for (const pid_t pid : killed) waitpid(pid, nullptr, 0);
  }
}

int shell_status(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::string describe_end(int wait_status) {
  if (WIFEXITED(wait_status)) return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
  const int signal = WTERMSIG(wait_status);
  return fmt::format("was killed by signal {} ({})", signal, strsignal(signal));
}

}  // namespace tutti::run
