// Runs a shell script as a user would type it, with tutti's programs on its PATH.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace tutti::testing {

// A temporary folder, in which scripts run.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  ~Folder();
  std::string path(const std::string& name = "") const { return path_ / name; }
  void write(const std::string& name, const std::string& text) const;
  // Empty if there is no such file.
  std::string read(const std::string& name) const;

 private:
  std::filesystem::path path_;
};

struct Outcome {
  int status;  // as in a shell's $?
  std::string out, err;
};

// If a script ends in `exec PROGRAM`, pid() and kill() refer to that program.
class Script {
 public:
  // `prepare` runs in the child.
  Script(const Folder& folder, const std::string& text, const std::function<void()>& prepare = {});
  Script(const Script&) = delete;
  ~Script();

  void kill(int signal) const;
  pid_t pid() const { return pid_; }
  std::string out() const { return folder_.read(name_ + ".out"); }
  // Waits until stdout has this many lines, and returns them.
  std::vector<std::string> await_lines(size_t count) const;
  Outcome finish();

 private:
  const Folder& folder_;
  std::string name_;
  pid_t pid_;
};

inline Outcome run_script(const Folder& folder, const std::string& text) {
  return Script(folder, text).finish();
}

std::vector<std::string> lines_of(const std::string& text);
std::vector<std::string> sorted_lines(const std::string& text);

// Polls until `reached` returns true, and throws after a minute.
void await(const std::string& goal, const std::function<bool()>& reached);
// The letter of a process's state in /proc; X if it has gone or is a zombie.
char state_of(pid_t pid);
// Waits for the end of each process in `pids`, a list separated by white space.
void await_deaths(const std::string& pids);

}  // namespace tutti::testing
