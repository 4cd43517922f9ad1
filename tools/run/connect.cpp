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

pid_t fork_agent(Pipe& orders, Pipe& reports) {
  const pid_t pid = check(fork(), "cannot start a process (see ulimit -u)");
  if (pid > 0) return pid;
  orders.writer = Descriptor();
  reports.reader = Descriptor();
  try {
    run_agent(Channel(std::move(orders.reader), std::move(reports.writer), "the launcher"),
              Site::local);
  } catch (const std::exception& error) {
    fmt::print(stderr, "tutti-run: {}\n", error.what());
    _exit(1);
  }
  _exit(0);
}

pid_t start_ssh(const Host& host, const Job& job, const Pipe& orders, const Pipe& reports) {
  // The path of the agent is all that the remote shell reads. No host's name begins with a dash.
  const std::vector<std::string> command{
      "/bin/sh",   "-c",      "exec " + job.ssh + " \"$@\"",
      "tutti-run", host.name, fmt::format("exec {} --agent", quote_for_shell(job.agent))};
  return spawn(command, {orders.reader.get(), reports.writer.get(), STDERR_FILENO}, [] {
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
  Pipe orders = make_pipe(), reports = make_pipe();
  const Site site = is_this_host(host.name) ? Site::local : Site::remote;
  const pid_t pid =
      site == Site::local ? fork_agent(orders, reports) : start_ssh(host, job, orders, reports);
  return {site, pid, Channel(std::move(reports.reader), std::move(orders.writer), host.name)};
}

}  // namespace tutti::run
