// Forking an agent, or reaching one over ssh.
#include "tools/run/connect.hpp"

#include <fmt/core.h>
#include <strings.h>

#include <climits>
#include <csignal>

#include "tools/run/process.hpp"

namespace tutti::run {
namespace {

std::string quote_for_shell(const std::string& word) {
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

pid_t fork_agent(Pipe& to_agent, Pipe& from_agent) {
  const pid_t pid = check(fork(), "cannot start a process (see ulimit -u)");
  if (pid > 0) return pid;
  to_agent.writer = Descriptor();
  from_agent.reader = Descriptor();
  try {
    run_agent(
        MessageStream(std::move(to_agent.reader), std::move(from_agent.writer), "the launcher"),
        Location::local);
  } catch (const std::exception& error) {
    fmt::print(stderr, "tutti-run: {}\n", error.what());
    _exit(1);
  }
  _exit(0);
}

pid_t start_ssh(const Host& host, const Job& job, const Pipe& to_agent, const Pipe& from_agent) {
  // The path of the agent is all that the remote shell reads. No host's name begins with a dash.
  const std::vector<std::string> command{
      "/bin/sh",   "-c",      "exec " + job.ssh + " \"$@\"",
      "tutti-run", host.name, fmt::format("exec {} --agent", quote_for_shell(job.agent))};
  return spawn(command, {to_agent.reader.get(), from_agent.writer.get(), STDERR_FILENO}, [] {
    // ssh stays in the foreground, where it can ask for a password, and has to outlive the
    // terminal's signals to carry them to the ranks.
    for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2}) {
      std::signal(signal, SIG_IGN);
    }
    unsetenv("SSH_CONNECTION");  // a stand-in for ssh would pass on the launcher's own
  });
}

}  // namespace

bool is_this_host(const std::string& name) {
  std::array<char, HOST_NAME_MAX + 1> own{};
  gethostname(own.data(), own.size());
  return strcasecmp(name.c_str(), "localhost") == 0 || strcasecmp(name.c_str(), own.data()) == 0 ||
         name == "127.0.0.1" || name == "::1";
}

Connection connect_to(const Host& host, const Job& job) {
  Pipe to_agent = make_pipe(), from_agent = make_pipe();
  const Location location = is_this_host(host.name) ? Location::local : Location::remote;
  const pid_t pid = location == Location::local ? fork_agent(to_agent, from_agent)
                                                : start_ssh(host, job, to_agent, from_agent);
  return {location, pid,
          MessageStream(std::move(from_agent.reader), std::move(to_agent.writer), host.name)};
}

}  // namespace tutti::run
