// The process's service thread. It owns the listeners, and does all the talking outside the data
// path, so that links are made and questions are answered while the caller computes. It sleeps when
// there is nothing to do, and lives for as long as a communicator does.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "lib/control/acceptor.hpp"
#include "lib/control/protocol.hpp"
#include "lib/control/roster.hpp"
#include "lib/control/shortage.hpp"
#include "lib/os/clock.hpp"

namespace tutti {

// Where the service delivers the requests for one rank of one communicator.
class Handler {
 public:
  virtual ~Handler() = default;
  [[nodiscard]] virtual const Roster& roster() const = 0;
  // Empty unless the communicator survives.
  [[nodiscard]] virtual SenderInfo sender() const { return {}; }
  // Called by `Service::open`. From then on the desk may post errands.
  virtual void on_open() {}
  // Another communicator of this process has found a rank on another host silent.
  virtual void on_silence_elsewhere() {}
  // The request has been proved to come from the job. The reply is sealed with `session_key`.
  virtual void serve(const Request& request, FrameStream frames, const Key& session_key) = 0;
  // Something went wrong in this process while the service worked for this desk.
  virtual void fail_here(const Failure& failure) = 0;
  // For how many seconds a shortage of descriptors may last before it is such a failure.
  [[nodiscard]] virtual double shortage_timeout(const SystemFailure& /*shortage*/) const {
    return 1;
  }
};

// Something that takes the service thread several turns.
class Task {
 public:
  static constexpr double tick_seconds = 0.05;

  virtual ~Task() = default;
  // It has fired already if its `revents` are set, as those of a stream within the process may be.
  [[nodiscard]] virtual pollfd entry() const = 0;
  // Called at first, when the entry fires, and every so often. Returns true when it is over.
  virtual bool advance(double time) = 0;
  // False skips one of the calls that come every so often.
  [[nodiscard]] virtual bool wants_tick(double /*time*/) const { return true; }
  // The most seconds that the service may sleep between two of those calls.
  [[nodiscard]] virtual double longest_sleep() const { return tick_seconds; }
};

struct Listener {
  Address address;
  Descriptor socket;
};

class Service {
 public:
  static std::shared_ptr<Service> get(std::span<const int> cpus);
  explicit Service(std::span<const int> cpus);
  ~Service();

  // The name of the Unix listener; empty if Unix sockets are denied.
  [[nodiscard]] std::string local_name() const { return local_ ? local_->address.host : ""; }
  // Whether the card's rank is in this process. The listener's name holds a random number.
  [[nodiscard]] bool serves(const Card& card) const {
    return local_ && card.local_name == local_->address.host;
  }
  // For an errand: connects to this service with no socket. The request must be written at once.
  ByteStream connect_in_process();
  // Listens at `host`, on one of `ports` or on any, for as long as the result is held. All the
  // process's communicators share a listener that suits them.
  std::shared_ptr<const Listener> listen(const Address& host, std::span<const int> ports);

  void open(const std::shared_ptr<Handler>& handler);
  // Afterwards the service does nothing more for the desk. A successor gets its requests instead.
  void close(const Handler& handler, const std::shared_ptr<Handler>& successor = nullptr);

  // Tells every other desk that this one has found a rank on another host silent.
  void report_silence(const Handler& witness);

  // Runs the task or the errand on the service thread, unless the desk is closed by then.
  void post(const Handler& handler, std::function<void()> task);
  void post(const Handler& handler, std::unique_ptr<Task> task);
  // Likewise, but first serves the requests that have reached the listeners by now.
  void post_after_callers(const Handler& handler, std::function<void()> task);
  // Writes a frame, and hands the stream to `then`; it is empty if the caller has hung up.
  void answer(const Handler& handler, FrameStream frames, const Frame& frame,
              std::function<void(ByteStream)> then = {});
  [[nodiscard]] bool is_current_thread() const;

 private:
  using HandlerKey = std::pair<uint64_t, int>;

  struct Job {
    HandlerKey handler;
    const Handler* owner;  // Its key alone could be a successor's by the time that the job runs.
    std::unique_ptr<Task> task;
    bool due = true;
  };

  static HandlerKey key_of(const Handler& handler) {
    return {handler.roster().id, handler.roster().rank};
  }

  void run();
  void take_turn();
  void wait(std::span<const std::shared_ptr<const Listener>> listeners);
  void admit(const Listener& listener);
  void receive(Incoming visit);
  void show_in(const Request& request, Incoming visit);
  void list_rosters(Incoming visit);
  bool advance(Job& job, double time);
  void enqueue(const Handler* handler, std::unique_ptr<Task> task);
  std::shared_ptr<Handler> find(HandlerKey key);
  std::vector<std::shared_ptr<Handler>> all_handlers();

  Doorbell doorbell_;
  std::shared_ptr<const Listener> local_;

  std::mutex mutex_;
  std::map<HandlerKey, std::shared_ptr<Handler>> handlers_;
  std::vector<std::weak_ptr<const Listener>> listeners_;
  std::list<Job> posted_;
  bool stopping_ = false;

  // The thread's own.
  Stopwatch clock_;
  double last_tick_ = 0;
  Acceptor acceptor_;
  std::vector<FrameStream> callers_in_process_;
  Shortage accept_shortage_;
  double accept_again_at_ = 0;
  std::list<Job> jobs_;
  std::thread thread_;
};

// Listens at `host` on the first free one of `ports`, or on any port if none are given.
Listener open_listener(const Address& host, std::span<const int> ports);

}  // namespace tutti
