#include "lib/control/service.hpp"

#include <unistd.h>

#include <future>

#include "lib/os/invariant.hpp"

namespace tutti {
namespace {

constexpr double tick_seconds = Task::tick_seconds;

class FunctionTask final : public Task {
 public:
  FunctionTask(std::function<void(double)> body, bool repeats)
      : body_(std::move(body)), repeats_(repeats) {}
  bool advance(double time) override {
    body_(time);
    return !repeats_;
  }

 private:
  std::function<void(double)> body_;
  bool repeats_;
};

class ReplyTask final : public Task {
 public:
  ReplyTask(Incoming incoming, Bytes bytes, std::function<void(ByteStream)> then)
      : incoming_(std::move(incoming)), then_(std::move(then)) {
    incoming_.send(std::move(bytes));
  }

  [[nodiscard]] pollfd entry() const override { return incoming_.frames.entry(); }

  bool advance(double time) override {
    deadline_ = std::min(deadline_, time + 10);
    const bool written = incoming_.frames.flush();
    if (!written && !incoming_.frames.ended() && time < deadline_) return false;
    if (then_) then_(written ? std::move(incoming_.frames.stream()) : ByteStream());
    return true;
  }

 private:
  Incoming incoming_;
  std::function<void(ByteStream)> then_;
  double deadline_ = forever;
};

}  // namespace

Service::Service(std::span<const int> cpus) {
  // tutti-info finds a job by these names.
  const Address name{Address::Family::local,
                     fmt::format("tutti-{}-{:x}", getpid(), random_number())};
  if (Descriptor socket = listen_at(name)) {
    local_ = std::make_shared<Listener>(Listener{name, std::move(socket)});
    listeners_.push_back(local_);
  } else {
    throw_if_shortage("open a socket");
  }
  thread_ = start_thread("tutti-service", cpus, [this] { run(); });
}

Service::~Service() {
  stopping_ = true;
  doorbell_.ring();
  thread_.join();
}

std::shared_ptr<const Listener> Service::listen(const Address& host, std::span<const int> ports) {
  const std::lock_guard lock(mutex_);
  for (const auto& held : listeners_) {
    auto listener = held.lock();
    if (!listener || listener->address.with_port(0) != host) continue;
    if (ports.empty() || std::ranges::count(ports, listener->address.port) > 0) return listener;
  }
  auto listener = std::make_shared<const Listener>(open_listener(host, ports));
  listeners_.push_back(listener);
  doorbell_.ring();
  return listener;
}

ByteStream Service::connect_in_process() {
  invariant(is_current_thread(), "only the service thread connects within the process");
  auto [near, far] = ByteStream::pair_in_process();
  incoming_in_process_.emplace_back(std::move(far));
  return std::move(near);
}

void Service::open(const std::shared_ptr<Handler>& handler) {
  const std::lock_guard lock(mutex_);
  handlers_[key_of(*handler)] = handler;
}

void Service::close(const Handler& handler, const std::shared_ptr<Handler>& successor) {
  const auto closed = std::make_shared<std::promise<void>>();
  const std::future<void> done = closed->get_future();
  const auto drop = [this, key = key_of(handler), successor, closed](double /*time*/) {
    tasks_.remove_if([&](const Scheduled& one) { return one.owner != nullptr && one.key == key; });
    const std::lock_guard lock(mutex_);
    handlers_.erase(key);
    if (successor) handlers_[key] = successor;
    closed->set_value();
  };
  enqueue(nullptr, std::make_unique<FunctionTask>(drop, false));
  done.wait();
}

void Service::report_silence(const Handler& witness) {
  for (const auto& handler : all_handlers()) {
    if (handler.get() != &witness) handler->on_silence_elsewhere();
  }
}

void Service::post(const Handler& handler, std::unique_ptr<Task> task) {
  enqueue(&handler, std::move(task));
}

void Service::post(const Handler& handler, std::function<void()> body) {
  post(handler,
       std::make_unique<FunctionTask>([body = std::move(body)](double) { body(); }, false));
}

void Service::repeat(const Handler& handler, double longest_sleep,
                     std::function<void(double)> body) {
  auto task = std::make_unique<FunctionTask>(std::move(body), true);
  task->longest_sleep = std::max(tick_seconds, longest_sleep);
  post(handler, std::move(task));
}

void Service::reply(const Handler& handler, Incoming incoming, Bytes bytes,
                    std::function<void(ByteStream)> then) {
  post(handler,
       std::make_unique<ReplyTask>(std::move(incoming), std::move(bytes), std::move(then)));
}

void Service::enqueue(const Handler* handler, std::unique_ptr<Task> task) {
  const std::lock_guard lock(mutex_);
  if (posted_.empty()) doorbell_.ring();
  posted_.push_back(
      {handler != nullptr ? key_of(*handler) : HandlerKey(), handler, std::move(task)});
}

void Service::run() {
  while (!stopping_) {
    try {
      take_turn();
    } catch (const std::exception&) {
      // Memory has run out, and peers would find this process silent.
      const Failure failure = current_failure();
      for (const auto& handler : all_handlers()) handler->on_error(failure);
      poll_for({}, tick_seconds);
    }
  }
}

// One turn: run the tasks that are due, sleep, and dispatch the requests that have come.
void Service::take_turn() {
  std::vector<std::shared_ptr<const Listener>> listeners;
  {
    const std::lock_guard lock(mutex_);
    doorbell_.clear();
    if (stopping_) return;
    tasks_.splice(tasks_.end(), posted_);
    std::erase_if(listeners_, [](const auto& held) { return held.expired(); });
    for (const auto& held : listeners_) {
      if (auto listener = held.lock()) listeners.push_back(std::move(listener));
    }
  }

  const double time = clock_.read();
  const bool tick = time >= last_tick_ + tick_seconds;
  if (tick) last_tick_ = time;
  for (auto next = tasks_.begin(); next != tasks_.end();) {
    const bool due = next->due || (tick && next->task->wants_tick(time));
    next = due && advance(*next, time) ? tasks_.erase(next) : std::next(next);
  }

  wait(listeners);
  for (FrameStream& frames : std::exchange(incoming_in_process_, {})) {
    if (std::optional<Frame> frame = frames.receive(Acceptor::max_frame_bytes)) {
      dispatch({std::move(frames), std::move(*frame)});
    }
  }
  for (Incoming& incoming : acceptor_.collect(clock_.read())) dispatch(std::move(incoming));
}

// Sleeps in poll, marks the tasks whose entries have fired, and accepts connections.
void Service::wait(std::span<const std::shared_ptr<const Listener>> listeners) {
  // A listener whose connection could not be accepted would fire again at once.
  const bool accepts = clock_.read() >= accept_again_at_;
  if (!accepts) listeners = {};
  double seconds = accepts && acceptor_.empty() ? forever : tick_seconds;
  if (!incoming_in_process_.empty()) seconds = 0;

  // poll refuses more entries than `ulimit -n`, even entries that have no descriptor.
  std::vector<pollfd> entries;
  std::vector<Scheduled*> polled;
  for (Scheduled& scheduled : tasks_) {
    const pollfd entry = scheduled.task->entry();
    scheduled.due = entry.revents != 0;
    seconds = std::min(seconds, scheduled.due ? 0 : scheduled.task->longest_sleep);
    if (entry.fd < 0) continue;
    entries.push_back(entry);
    polled.push_back(&scheduled);
  }
  for (const auto& listener : listeners) entries.push_back({listener->socket.get(), POLLIN, 0});
  acceptor_.add_entries(entries);
  entries.push_back(doorbell_.entry());
  poll_for(entries, seconds);

  auto entry = entries.begin();
  for (Scheduled* scheduled : polled) scheduled->due = (entry++)->revents != 0;
  const double paused_until = accept_again_at_;
  for (const auto& listener : listeners) {
    if ((entry++)->revents != 0) accept(*listener);
  }
  if (accepts && accept_again_at_ == paused_until) accept_shortage_.end(clock_.read());
}

void Service::accept(const Listener& listener) {
  const double time = clock_.read();
  try {
    acceptor_.accept(listener.socket, time);
  } catch (const SystemFailure& failure) {
    accept_again_at_ = time + tick_seconds;
    for (const auto& handler : all_handlers()) {
      const double timeout = handler->shortage_timeout(failure);
      if (!accept_shortage_.should_retry(failure, time, timeout)) handler->on_error(failure);
    }
  }
}

bool Service::advance(Scheduled& scheduled, double time) {
  if (scheduled.owner == nullptr) return scheduled.task->advance(time);
  const std::shared_ptr<Handler> handler = find(scheduled.key);
  if (handler.get() != scheduled.owner) return true;
  try {
    return scheduled.task->advance(time);
  } catch (const std::exception&) {
    handler->on_error(current_failure());
    return true;
  }
}

void Service::dispatch(Incoming incoming) {
  Request request;
  try {
    request = decode<Request>(incoming.frame.body);
  } catch (const Malformed&) {
    return incoming.reject();
  }
  if (request.purpose == Purpose::rosters) return list_rosters(std::move(incoming));
  if (request.purpose == Purpose::join) {
    // A replacement knows neither the communicator's id nor its key, but only the join key.
    for (const auto& handler : all_handlers()) {
      const Key& key = handler->roster().join_key.key;
      if (key.empty() || !incoming.authenticate(key) || handler->sender().fenced) continue;
      return handler->serve({.purpose = Purpose::join}, std::move(incoming));
    }
  } else if (const std::shared_ptr<Handler> handler = find({request.communicator, request.to});
             handler && incoming.authenticate(handler->roster().key)) {
    return handler->serve(request, std::move(incoming));
  }
  incoming.reject();
}

// A roster holds its job's key, so only this process's own user, or root, may have it.
void Service::list_rosters(Incoming incoming) {
  const Descriptor& socket = incoming.frames.socket();
  const uid_t user = credentials_of(socket.get()).uid;
  if (is_tcp(socket) || (user != geteuid() && user != 0) || !incoming.authenticate({})) {
    return incoming.reject();
  }
  RosterList list{.inits = ListedInit::all()};
  for (const auto& one : all_handlers()) list.rosters.push_back(FlatRoster::from(one->roster()));
  enqueue(nullptr, std::make_unique<ReplyTask>(std::move(incoming), encode(list), nullptr));
}

std::shared_ptr<Handler> Service::find(HandlerKey key) {
  const std::lock_guard lock(mutex_);
  const auto found = handlers_.find(key);
  return found == handlers_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Handler>> Service::all_handlers() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Handler>> handlers;
  for (const auto& [key, handler] : handlers_) handlers.push_back(handler);
  return handlers;
}

std::vector<Key> Service::all_keys() {
  std::vector<Key> keys;
  for (const auto& handler : all_handlers()) {
    keys.push_back(handler->roster().key);
    if (const Key& key = handler->roster().join_key.key; !key.empty()) keys.push_back(key);
  }
  return keys;
}

}  // namespace tutti
