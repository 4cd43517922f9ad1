// PMI-1, as MPICH's mpiexec, Flux and Slurm offer it, as a store. Every server has key-value calls,
// but they need a barrier, in which nobody can tell which rank is missing. So the name service is
// used where the server is known to have one.
#include <fcntl.h>
#include <link.h>
#include <unistd.h>

#include <mutex>

#include "lib/bootstrap/stores/blocking_socket.hpp"
#include "lib/bootstrap/stores/store.hpp"
#include "lib/control/frame_stream.hpp"

namespace tutti {
namespace {

constexpr size_t max_line_bytes = 4096;
constexpr const char* pmi_init = "cmd=init pmi_version=1 pmi_subversion=1";

// The value of `name` in a line such as "cmd=lookup_result rc=0 port=x". Empty if there is none.
std::string field(const std::string& line, const std::string& name) {
  const size_t found = (" " + line).find(" " + name + "=");
  if (found == std::string::npos) return "";
  const size_t start = found + name.size() + 1;
  return line.substr(start, line.find(' ', start) - start);
}

void check_answer(const std::string& answer) {
  if (field(answer, "info") == "ok" || field(answer, "rc") == "0") return;
  throw Failure(TUTTI_SYSTEM_ERROR,
                fmt::format("the launcher's PMI server refused a value ({}); set address",
                            printable(field(answer, "msg"))));
}

// After a failure, some servers fill the field with a word such as "unknown".
std::optional<std::string> value_of(const std::string& answer, const std::string& name) {
  const std::string status = field(answer, "rc");
  std::string value = field(answer, name);
  if (value.empty() || !(status.empty() || status == "0")) return std::nullopt;
  return value;
}

// If the descriptor was closed, its number may have gone to a file, or to a socket that this
// process made. The peer's id alone proves nothing, since some sandboxes always give the caller's
// own; but a socket that has come through exec lacks FD_CLOEXEC.
bool is_inherited_socket(int descriptor) {
  const ucred peer = credentials_of(descriptor);
  const bool made_here = peer.pid == getpid() && fcntl(descriptor, F_GETFD) != 0;
  return peer.uid != static_cast<uid_t>(-1) && !made_here;
}

std::atomic<bool> has_session = false;

// The launcher gives a process one connection for its whole life, which MPI may be using too.
struct Session {
  void attach(int inherited) {
    if (!is_inherited_socket(inherited)) {
      refuse("PMI_FD is {}, which this process did not inherit or has closed; set address",
             inherited);
    }
    socket = Descriptor([&] { return fcntl(inherited, F_DUPFD_CLOEXEC, 0); });
    if (!socket) throw system_failure("copy PMI_FD");
    has_session = true;
  }

  void open(int inherited, InitDeadline& deadline) {
    if (!socket) {
      attach(inherited);
      send(pmi_init, deadline);
    }
    if (job.empty()) job = field(ask("cmd=get_my_kvsname", deadline), "kvsname");
  }

  std::string ask(const std::string& request, InitDeadline& deadline) {
    send(request, deadline);
    return receive(deadline);
  }

  // PMI allows one request at a time, and an interrupted init may have left one unanswered.
  void send(const std::string& request, InitDeadline& deadline) {
    if (is_answer_due) receive(deadline);
    BlockingSocket{socket, server, deadline}.write(request + "\n");
    is_answer_due = true;
  }

  // Reads byte by byte, so as to take nothing that is meant for MPI.
  std::string receive(InitDeadline& deadline) {
    const BlockingSocket launcher{socket, server, deadline};
    std::string line;
    while (!line.ends_with('\n')) {
      if (line.size() == max_line_bytes) refuse("PMI_FD does not speak PMI; set address");
      line += launcher.read(1);
    }
    is_answer_due = false;
    line.pop_back();
    return line;
  }

  // Sleeps for a moment at most.
  bool has_answer(InitDeadline& deadline) const {
    pollfd entry{socket.get(), POLLIN, 0};
    deadline.wait({&entry, 1});
    return entry.revents != 0;
  }

  // A name server may serve many jobs, so a name starts with that of the job's own store.
  void publish_name(const std::string& name, const std::string& value, InitDeadline& deadline) {
    check_answer(
        ask(fmt::format("cmd=publish_name service={}-{} port={}", job, name, value), deadline));
  }

  std::optional<std::string> look_up_name(const std::string& name, InitDeadline& deadline) {
    return value_of(ask(fmt::format("cmd=lookup_name service={}-{}", job, name), deadline), "port");
  }

  static constexpr const char* server = "the launcher's PMI server";
  std::mutex mutex;
  Descriptor socket;
  std::string job;
  bool is_answer_due = false;
  int barriers_owed = 0;
  std::optional<std::string> slurm_secret;
};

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

class PmiStore : public KeyValueStore {
 public:
  PmiStore(int socket, InitDeadline& deadline)
      : KeyValueStore(Scope::this_job, deadline), socket_(socket) {}

 protected:
  std::unique_lock<std::mutex> open_session() {
    std::unique_lock lock(session_.mutex);
    session_.open(socket_, deadline_);
    return lock;
  }

  Session& session_ = per_process<Session>();

 private:
  int socket_;
};

class PmiNames final : public PmiStore {
 public:
  using PmiStore::PmiStore;

 private:
  void set(const std::string& key, const std::string& value) override {
    const auto lock = open_session();
    session_.publish_name(key, value, deadline_);
  }

  std::optional<std::string> get(const std::string& key) override {
    const auto lock = open_session();
    return session_.look_up_name(key, deadline_);
  }
};

// Each init has one barrier, which rank 0 enters after its put and the others before their get.
class PmiValues final : public PmiStore {
 public:
  using PmiStore::PmiStore;

 private:
  void set(const std::string& key, const std::string& value) override {
    const auto lock = start();
    check_answer(session_.ask(
        fmt::format("cmd=put kvsname={} key={} value={}", session_.job, key, value), deadline_));
    pass_barriers();
  }

  std::optional<std::string> get(const std::string& key) override {
    const auto lock = start();
    pass_barriers();
    return value_of(
        session_.ask(fmt::format("cmd=get kvsname={} key={}", session_.job, key), deadline_),
        "value");
  }

  // An init that fails still owes its barrier, or the ranks' counts would drift apart.
  std::unique_lock<std::mutex> start() {
    auto lock = open_session();
    if (!std::exchange(has_started_, true)) ++session_.barriers_owed;
    await_barrier();
    return lock;
  }

  void pass_barriers() {
    while (session_.barriers_owed > 0) {
      session_.send("cmd=barrier_in", deadline_);
      --session_.barriers_owed;
      await_barrier();
    }
  }

  void await_barrier() {
    if (!session_.is_answer_due) return;
    while (!session_.has_answer(deadline_)) {
      deadline_.retry("a rank that has not called init; it is one that does not report this");
    }
    session_.receive(deadline_);
  }

  bool has_started_ = false;
};

bool has_loaded_mpi() {
  const auto is_mpi = [](dl_phdr_info* library, size_t /*size*/, void* /*context*/) {
    const std::string_view path = library->dlpi_name;
    const std::string_view name = path.substr(path.rfind('/') + 1);
    return int{name.starts_with("libmpi") || name.starts_with("libpmi")};
  };
  return dl_iterate_phdr(is_mpi, nullptr) != 0;
}

// Slurm answers only a task's first init, and closes the connection at that client's finalize.
bool is_first_client(Session& session, int socket, InitDeadline& deadline) {
  constexpr double first_answer_seconds = 5;
  pollfd closed{socket, POLLIN, 0};
  if (!is_inherited_socket(socket) || poll(&closed, 1, 0) != 0) return false;
  session.attach(socket);
  session.send(pmi_init, deadline);
  for (const double until = deadline.waited() + first_answer_seconds; deadline.waited() < until;) {
    if (session.has_answer(deadline)) return true;
  }
  session.socket = {};
  return false;
}

}  // namespace

std::unique_ptr<KeyValueStore> open_pmi_names(int socket, InitDeadline& deadline) {
  return std::make_unique<PmiNames>(socket, deadline);
}

std::unique_ptr<KeyValueStore> open_pmi_values(int socket, InitDeadline& deadline) {
  return std::make_unique<PmiValues>(socket, deadline);
}

// The connection is finalized at once. A later client in the task then finds it closed, and does
// not wait for an answer that will never come.
std::string share_secret_through_slurm(int socket, int rank, InitDeadline& deadline) {
  auto& session = per_process<Session>();
  const std::lock_guard lock(session.mutex);
  if (session.slurm_secret) return *session.slurm_secret;
  if (!session.socket && (has_loaded_mpi() || !is_first_client(session, socket, deadline))) {
    return session.slurm_secret.emplace();
  }
  session.open(socket, deadline);
  constexpr const char* name = "tutti-secret";
  std::optional<std::string> secret;
  if (rank == 0) session.publish_name(name, secret.emplace(random_text()), deadline);
  while (!secret && !(secret = session.look_up_name(name, deadline))) {
    deadline.retry(
        "rank 0, whose secret is not in Slurm's PMI server: it has not called init, or it has "
        "loaded MPI and this rank has not; for that, set secret");
  }
  session.slurm_secret = secret;
  session.ask("cmd=finalize", deadline);
  session.socket = {};
  return *secret;
}

}  // namespace tutti
