// The name service of PMI-1, as MPICH's mpiexec offers it, as a store. PMI's key-value store
// would need a barrier, in which nobody could tell which rank is missing.
#include <fcntl.h>
#include <unistd.h>

#include <mutex>

#include "lib/bootstrap/stores/blocking_socket.hpp"
#include "lib/bootstrap/stores/store.hpp"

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
    // If the descriptor was closed, its number may have gone to a file, or to a socket that this
    // process made. The peer's id alone proves nothing, since some sandboxes always give the
    // caller's own; but a socket that has come through exec lacks FD_CLOEXEC.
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
    launcher.write(request + "\n");
    std::string line;
    for (++unanswered; unanswered > 0; --unanswered) {
      for (line.clear(); !line.ends_with('\n');) {
        if (line.size() == max_line_bytes) refuse("PMI_FD does not speak PMI; set address");
        line += launcher.read(1);
      }
    }
    line.pop_back();
    return line;
  }

  std::mutex mutex;
  Descriptor socket;
  int unanswered = 0;  // An interrupted init leaves an answer behind.
};

std::atomic<bool> has_session = false;

// mpiexec kills the job when a client leaves without this. It also ends the connection for MPI, so
// it runs after the program's own exit handlers.
[[gnu::destructor]] void finalize_pmi() try {
  if (!has_session) return;
  auto& session = per_process<Session>();
  const std::unique_lock lock(session.mutex, std::try_to_lock);
  InitDeadline deadline(Settings{});
  if (lock && session.socket) session.ask("cmd=finalize", deadline);
} catch (const std::exception&) {
  return;  // MPI has finalized already.
}

class Pmi final : public KeyValueStore {
 public:
  Pmi(int socket, InitDeadline& deadline)
      : KeyValueStore(Scope::this_job, deadline), socket_(socket) {}

 private:
  void set(const std::string& key, const std::string& value) override {
    const std::string answer = ask("publish_name", key + " port=" + value);
    if (field(answer, "info") == "ok" || field(answer, "rc") == "0") return;
    throw Failure(TUTTI_SYSTEM_ERROR,
                  fmt::format("mpiexec refused to publish a name ({}); set address",
                              printable(field(answer, "msg"))));
  }

  std::optional<std::string> get(const std::string& key) override {
    const std::string value = field(ask("lookup_name", key), "port");
    return value.empty() ? std::nullopt : std::optional(value);
  }

  // A name server may serve many jobs, so a name starts with that of the job's own store.
  std::string ask(const char* command, const std::string& rest) {
    const std::lock_guard lock(session_.mutex);
    has_session = true;
    session_.open(socket_, deadline_);
    if (job_.empty()) job_ = field(session_.ask("cmd=get_my_kvsname", deadline_), "kvsname");
    return session_.ask(fmt::format("cmd={} service={}-{}", command, job_, rest), deadline_);
  }

  int socket_;
  std::string job_;
  Session& session_ = per_process<Session>();
};

}  // namespace

std::unique_ptr<KeyValueStore> open_pmi(int socket, InitDeadline& deadline) {
  return std::make_unique<Pmi>(socket, deadline);
}

}  // namespace tutti
