// The process's service thread. It owns the listeners and does all communication outside the data
// path, so links are made and requests are answered while the caller computes. It sleeps when it
// has nothing to do, and lives for as long as any communicator does.
#pragma once

#include <list>
#include <map>

#include "lib/control/acceptor.hpp"
#include "lib/control/protocol.hpp"

namespace tutti {

// Takes the requests for one rank of one communicator, which its roster names.
class Handler {
 public:
  virtual ~Handler() = default;
  [[nodiscard]] virtual const Roster& roster() const = 0;
  // What each message of this handler's says about its sender.
  [[nodiscard]] virtual SenderInfo sender() const { return {}; }
  // The request has been authenticated.
  virtual void serve(const Request& request, Incoming incoming) = 0;
  // One of this handler's tasks has thrown, or the service itself is out of memory or descriptors.
  virtual void on_error(const Failure& error) = 0;
  // For how many seconds a shortage of descriptors may last before it is such an error.
  [[nodiscard]] virtual double shortage_timeout(const SystemFailure&) const { return 1; }
  // Another communicator of this process has found a rank on another host silent.
  virtual void on_silence_elsewhere() {}
};

// A non-blocking job that takes the service thread several turns.
class Task {
 public:
  static constexpr double tick_seconds = 0.05;

  virtual ~Task() = default;
  // What to poll for. An entry whose `revents` are set has fired already.
  [[nodiscard]] virtual pollfd entry() const { return {-1, 0, 0}; }
  // Called at first, when the entry fires, and at each tick. Returns true when the task is over.
  virtual bool advance(double time) = 0;
  [[nodiscard]] virtual bool wants_tick(double /*time*/) const { return true; }

  double longest_sleep = tick_seconds;  // An idle service ticks no more often than a task needs.
};

// Tracks a shortage of descriptors, which the application's own code or the user's other processes
// may cause for a moment. The service tries again at each tick.
class Shortage {
 public:
  // Whether the failure is a shortage that has lasted less than `timeout`.
  [[nodiscard]] bool should_retry(const SystemFailure& failure, double time, double timeout) {
    if (!since_) since_ = time;
    return failure.is_shortage() && time - *since_ < timeout;
  }
  // An attempt has worked. Returns how long the shortage lasted.
  double end(double time) { return time - std::exchange(since_, std::nullopt).value_or(time); }

 private:
  std::optional<double> since_;
};

// Any thread may call its methods, unless one says otherwise.
class Service {
 public:
  explicit Service(std::span<const int> cpus);
  ~Service();

  // The name of the Unix listener; empty if Unix sockets are denied.
  [[nodiscard]] std::string local_name() const { return local_ ? local_->address.host : ""; }
  // Whether the card's rank is in this process. The listener's name holds a random number.
  [[nodiscard]] bool serves(const Card& card) const {
    return local_ && card.local_name == local_->address.host;
  }
  // Only for a task: connects to this service with no socket. The request must be written at once.
  ByteStream connect_in_process();
  // Listens at `host`, on one of `ports` or on any, for as long as the result is held. All the
  // process's communicators share a listener that suits them.
  std::shared_ptr<const Listener> listen(const Address& host, std::span<const int> ports);

  void open(const std::shared_ptr<Handler>& handler);
  // Blocks until the handler's tasks have been dropped. A successor gets its requests from then on.
  void close(const Handler& handler, const std::shared_ptr<Handler>& successor = nullptr);
  // Calls `on_silence_elsewhere` of every other handler.
  void report_silence(const Handler& witness);

  // These run something on the service thread, unless the handler is closed by then.
  void post(const Handler& handler, std::unique_ptr<Task> task);
  void post(const Handler& handler, std::function<void()> body);
  void repeat(const Handler& handler, double longest_sleep, std::function<void(double time)> body);
  // Writes a reply, and hands the stream to `then`. The stream is empty if the peer has hung up.
  void reply(const Handler& handler, Incoming incoming, Bytes bytes,
             std::function<void(ByteStream)> then = {});
  [[nodiscard]] bool is_current_thread() const {
    return std::this_thread::get_id() == thread_.get_id();
  }

 private:
  using HandlerKey = std::pair<uint64_t, int>;  // The communicator's id, and the rank.

  struct Scheduled {
    HandlerKey key;
    const Handler* owner;  // Null for the service's own. The key alone could be a successor's.
    std::unique_ptr<Task> task;
    bool due = true;
  };

  static HandlerKey key_of(const Handler& its) { return {its.roster().id, its.roster().rank}; }

  void run();
  void take_turn();
  void wait(std::span<const std::shared_ptr<const Listener>> listeners);
  void accept(const Listener& listener);
  void dispatch(Incoming incoming);
  void list_rosters(Incoming incoming);
  bool advance(Scheduled& scheduled, double time);
  void enqueue(const Handler* handler, std::unique_ptr<Task> task);
  std::shared_ptr<Handler> find(HandlerKey key);
  std::vector<std::shared_ptr<Handler>> all_handlers();
  std::vector<Key> all_keys();

  Doorbell doorbell_;
  std::shared_ptr<const Listener> local_;
  std::atomic<bool> stopping_ = false;

  std::mutex mutex_;
  std::map<HandlerKey, std::shared_ptr<Handler>> handlers_;
  std::vector<std::weak_ptr<const Listener>> listeners_;
  std::list<Scheduled> posted_;

  // Only the service thread touches these.
  Stopwatch clock_;
  double last_tick_ = 0;
  Acceptor acceptor_{[this] { return all_keys(); }};
  std::vector<FrameStream> incoming_in_process_;
  Shortage accept_shortage_;
  double accept_again_at_ = 0;
  std::list<Scheduled> tasks_;
  std::thread thread_;
};

}  // namespace tutti
