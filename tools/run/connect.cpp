// Forking an agent, or reaching one through ssh or srun.
#include "tools/run/connect.hpp"

#include <fmt/core.h>
#include <strings.h>
#include <sys/prctl.h>

#include <algorithm>
#include <climits>
#include <csignal>

#include "tools/run/environment.hpp"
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

// The path of the agent is all that a remote shell reads. No host's name begins with a dash.
std::vector<std::string> ssh_command(const Host& host, const Job& job) {
  const std::string port = host.port != 0 ? fmt::format(" -p {}", host.port) : "";
  return {"/bin/sh",   "-c",      fmt::format("exec {}{} \"$@\"", job.ssh, port),
          "tutti-run", host.name, fmt::format("exec {} --agent", quote_for_shell(job.agent))};
}

// A step of one task, which gets all of the node's share of the allocation to divide among the
// ranks. Without --unbuffered, Slurm would hold a message back until it ended in a newline.
std::vector<std::string> srun_command(const Host& host, const Job& job) {
  return {"srun",
          "--nodelist=" + host.name,
          "--nodes=1",
          "--ntasks=1",
          "--ntasks-per-node=1",
          "--overlap",
          "--whole",
          "--cpu-bind=none",
          "--mpi=none",
          "--export=ALL",
          "--unbuffered",
          "--quiet",
          job.agent,
          "--agent"};
}

pid_t start_remote(const Host& host, const Job& job, const Pipe& to_agent, const Pipe& from_agent) {
  const auto command = job.uses_srun ? srun_command(host, job) : ssh_command(host, job);
  return spawn(command, {to_agent.reader.get(), from_agent.writer.get(), STDERR_FILENO}, [&] {
    if (job.uses_srun) {
      setsid();                    // srun takes the terminal's signals even if they are ignored
      prctl(PR_SET_PDEATHSIG, 0);  // only a live srun tells the agent that the launcher has gone
      unsetenv("SLURM_LABELIO");
    }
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
  const std::string full = own.data();
  // Slurm may know a node by another name than the node's own.
  const std::array<std::string, 6> names{"localhost",
                                         "127.0.0.1",
                                         "::1",
                                         full,
                                         full.substr(0, full.find('.')),
                                         variable("SLURMD_NODENAME")};
  return std::ranges::any_of(names, [&](const std::string& own_name) {
    return strcasecmp(name.c_str(), own_name.c_str()) == 0;
  });
}

Connection connect_to(const Host& host, const Job& job) {
  Pipe to_agent = make_pipe(), from_agent = make_pipe();
  const Location location = is_this_host(host.name) ? Location::local : Location::remote;
  const pid_t pid = location == Location::local ? fork_agent(to_agent, from_agent)
                                                : start_remote(host, job, to_agent, from_agent);
  return {location, pid,
          MessageStream(std::move(from_agent.reader), std::move(to_agent.writer), host.name)};
}

}  // namespace tutti::run
