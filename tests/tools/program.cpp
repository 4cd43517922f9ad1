#include "tests/tools/program.hpp"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

namespace tutti::testing {
namespace {

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

}  // namespace

Folder::Folder() {
  std::string name = std::filesystem::temp_directory_path() / "tutti-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), name);
  path_ = std::filesystem::canonical(name);
}

Folder::~Folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void Folder::write(const std::string& name, const std::string& text) const {
  std::ofstream(path(name)) << text;
}

std::string Folder::read(const std::string& name) const { return read_file(path(name)); }

Script::Script(const Folder& folder, const std::string& text, const std::function<void()>& prepare)
    : folder_(folder) {
  static int scripts = 0;
  name_ = fmt::format("script{}", ++scripts);
  const std::string whole = fmt::format("exec </dev/null >{0}.out 2>{0}.err; PATH='{1}':$PATH\n{2}",
                                        name_, TUTTI_PROGRAMS, text);
  pid_ = fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid_ > 0) return;
  [&]() noexcept {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setpgid(0, 0);
    for (const int signal : {SIGHUP, SIGPIPE})
      std::signal(signal, SIG_DFL);  // A test runner may ignore these signals.
    std::filesystem::current_path(folder.path());
    if (prepare) prepare();
    execl("/bin/bash", "bash", "-c", whole.c_str(), nullptr);
  }();
  _exit(127);
}

Script::~Script() {
  if (pid_ == 0) return;
  ::kill(-pid_, SIGKILL);
  kill(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Script::kill(int signal) const {
  if (pid_ != 0) ::kill(pid_, signal);
}

std::vector<std::string> Script::await_lines(size_t count) const {
  await(fmt::format("{} lines", count), [&] {
    const bool ended = state_of(pid_) == 'X';
    if (size_t(std::ranges::count(out(), '\n')) >= count) return true;
    if (ended) throw std::runtime_error("the script ended: " + folder_.read(name_ + ".err"));
    return false;
  });
  return lines_of(out());
}

Outcome Script::finish() {
  int status = 0;
  await("the script's end", [&] { return waitpid(pid_, &status, WNOHANG) == pid_; });
  pid_ = 0;
  return {WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status), out(),
          folder_.read(name_ + ".err")};
}

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::vector<std::string> sorted_lines(const std::string& text) {
  std::vector<std::string> lines = lines_of(text);
  std::sort(lines.begin(), lines.end());
  return lines;
}

void await(const std::string& goal, const std::function<bool()>& reached) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!reached()) {
    if (std::chrono::steady_clock::now() > deadline)
      throw std::runtime_error("waited in vain for " + goal);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

char state_of(pid_t pid) {
  const std::string stat = read_file(fmt::format("/proc/{}/stat", pid));
  const char state = stat.empty() ? 'X' : stat.at(stat.rfind(')') + 2);
  return state == 'Z' ? 'X' : state;
}

void await_deaths(const std::string& pids) {
  std::istringstream words(pids);
  int count = 0;
  for (pid_t pid = 0; words >> pid; ++count) {
    await(fmt::format("the end of process {}", pid), [&] { return state_of(pid) == 'X'; });
  }
  if (count == 0 || !words.eof()) throw std::runtime_error("not a list of processes: " + pids);
}

}  // namespace tutti::testing
