// The name service of PMI-1, as MPICH's mpiexec offers it, as a noticeboard. PMI's key-value store
// would need a barrier, in which nobody could tell which rank is missing.
#include <fcntl.h>
#include <unistd.h>

#include <mutex>

#include "lib/bootstrap/stores/blocking_socket.hpp"
#include "lib/bootstrap/stores/store.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

constexpr size_t max_line_bytes = 4096;

// The value of `name` in a line such as "cmd=lookup_result rc=0 port=x". Empty if there is none.
std::string field(const std::string& line, const std::string& name) {
  const size_t found = (" " + line).find(" " + name + "=");
  if (found == std::string::npos) return "";
  const size_t start = found + name.size() + 1;
  return line.substr(start, line.find(' ', start) - start);
}

// The launcher gives a process one connection for its whole life, which MPI may be using too.
struct Session {
  void open(int inherited, InitDeadline& deadline) {
    if (socket) return;
    // Where it was closed, its number may have gone to a file, or to a socket that this process
    // made. The peer's id alone proves nothing, since some sandboxes always give the caller's own;
    // but a socket that has come through exec lacks FD_CLOEXEC.
    const ucred peer = credentials_of(inherited);
    const bool made_here = peer.pid == getpid() && fcntl(inherited, F_GETFD) != 0;
    if (peer.uid == static_cast<uid_t>(-1) || made_here) {
      refuse("PMI_FD is {}, which this process did not inherit or has closed; set address",
             inherited);
    }
    socket = Descriptor([&] { return fcntl(inherited, F_DUPFD_CLOEXEC, 0); });
    if (!socket) throw system_failure("copy PMI_FD");
    ask("cmd=init pmi_version=1 pmi_subversion=1", deadline);
  }

  // Reads byte by byte, so as to take nothing that is meant for MPI.
  std::string ask(const std::string& request, InitDeadline& deadline) {
    const BlockingSocket launcher{socket, "mpiexec", deadline};
    launcher.say(request + "\n");
    std::string line;
    for (++unanswered; unanswered > 0; --unanswered) {
      for (line.clear(); !line.ends_with('\n');) {
        if (line.size() == max_line_bytes) refuse("PMI_FD does not speak PMI; set address");
        line += launcher.hear(1);
      }
    }
    line.pop_back();
    return line;
  }

  std::mutex mutex;
  Descriptor socket;
  int unanswered = 0;  // An interrupted init leaves an answer behind.
  Editions editions;
};

std::atomic<bool> has_session = false;

// mpiexec kills the job when a client leaves without this. It also ends the connection for MPI, so
// it runs after the program's own exit handlers.
[[gnu::destructor]] void take_leave() try {
  if (!has_session) return;
  auto& session = per_process<Session>();
  const std::unique_lock lock(session.mutex, std::try_to_lock);
  InitDeadline deadline(Settings{});
  if (lock && session.socket) session.ask("cmd=finalize", deadline);
} catch (const std::exception&) {
  return;  // MPI has taken its leave already.
}

class Pmi final : public KeyValueStore {
 public:
  explicit Pmi(int socket) : socket_(socket) {}

  void post(const std::string& key, const std::string& ticket, InitDeadline& deadline) override {
    const std::lock_guard lock(session_.mutex);
    const std::string answer = ask("publish_name", key, " port=" + ticket, deadline);
    session_.editions.advance(key);
    if (field(answer, "info") == "ok" || field(answer, "rc") == "0") return;
    throw Failure(TUTTI_SYSTEM_ERROR,
                  fmt::format("mpiexec refused to publish a name ({}); set address",
                              printable(field(answer, "msg"))));
  }

  std::string await(const std::string& key, InitDeadline& deadline) override {
    for (; !deadline.exhausted(); deadline.pause()) {
      const std::lock_guard lock(session_.mutex);
      std::string ticket = field(ask("lookup_name", key, "", deadline), "port");
      if (ticket.empty()) continue;
      session_.editions.advance(key);
      return ticket;
    }
    throw deadline.timeout("rank 0, which has not called init");
  }

 private:
  // A name server may serve many jobs, so a name starts with that of the job's own store.
  std::string ask(const char* command, const std::string& key, const std::string& rest,
                  InitDeadline& deadline) {
    has_session = true;
    session_.open(socket_, deadline);
    if (job_.empty()) job_ = field(session_.ask("cmd=get_my_kvsname", deadline), "kvsname");
    const std::string service = job_ + "-" + session_.editions.current(key);
    return session_.ask(fmt::format("cmd={} service={}{}", command, service, rest), deadline);
  }

  int socket_;
  std::string job_;
  Session& session_ = per_process<Session>();
};

}  // namespace

std::unique_ptr<KeyValueStore> open_pmi(int socket) { return std::make_unique<Pmi>(socket); }

}  // namespace tutti
