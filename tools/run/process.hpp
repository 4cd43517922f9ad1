// Starts child processes, and makes sure that none of their descendants stays behind.
#pragma once

#include <sys/types.h>

#include <array>
#include <chrono>
#include <functional>
#include <string>
#include <system_error>
#include <vector>

namespace tutti::run {

struct CannotRun : std::system_error {
  using system_error::system_error;
  int status() const { return code().value() == ENOENT ? 127 : 126; }  // as a shell has it
};

// Runs `command` with these as its stdin, stdout and stderr; `prepare` runs in the child first.
// The child is killed if this process dies. Throws CannotRun if the program does not start.
pid_t spawn(const std::vector<std::string>& command, const std::array<int, 3>& streams,
            const std::function<void()>& prepare);

// Returns a child's wait status. Kills the child if it has not ended within `limit`.
int reap_within(pid_t pid, std::chrono::milliseconds limit);

// From now on, orphaned descendants become children of this process instead of init.
void adopt_orphans();
// Kills and reaps every descendant of a process that adopts orphans; or, if `session` is not 0,
// those in that session.
void kill_descendants(pid_t session = 0);

// What a wait status means to a shell, and in words.
int shell_status(int wait_status);
std::string describe_end(int wait_status);

}  // namespace tutti::run
