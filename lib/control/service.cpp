#include "lib/control/service.hpp"

#include <unistd.h>

#include <cerrno>
#include <future>

#include "lib/os/invariant.hpp"
#include "lib/os/log.hpp"
#include "lib/os/thread.hpp"

namespace tutti {
namespace {

constexpr double tick_seconds = Task::tick_seconds;
// What the service does for no desk.
constexpr std::pair<uint64_t, int> no_handler{0, -1};

class OneShot final : public Task {
 public:
  explicit OneShot(std::function<void()> body) : body_(std::move(body)) {}
  [[nodiscard]] pollfd entry() const override { return {-1, 0, 0}; }
  bool advance(double /*time*/) override {
    body_();
    return true;
  }

 private:
  std::function<void()> body_;
};

class Answer final : public Task {
 public:
  Answer(FrameStream frames, const Frame& frame, std::function<void(ByteStream)> then)
      : frames_(std::move(frames)), then_(std::move(then)) {
    frames_.send(frame);
  }

  [[nodiscard]] pollfd entry() const override { return frames_.entry(); }

  bool advance(double time) override {
    deadline_ = std::min(deadline_, time + 10);
    const bool written = frames_.flush();
    if (!written && !frames_.ended() && time < deadline_) return false;
    if (then_) then_(written ? std::move(frames_.stream()) : ByteStream());
    return true;
  }

 private:
  FrameStream frames_;
  std::function<void(ByteStream)> then_;
  double deadline_ = forever;
};

struct SharedService {
  std::mutex mutex;
  std::weak_ptr<Service> service;
};

}  // namespace

Listener open_listener(const Address& host, std::span<const int> ports) {
  static constexpr std::array any_port{0};
  for (const int port : ports.empty() ? any_port : ports) {
    if (Descriptor socket = listen_at(host.with_port(port))) {
      const uint16_t bound = local_address(socket).value_or(Address()).port;
      return {host.with_port(bound), std::move(socket)};
    }
    if (errno != EADDRINUSE) throw system_failure("listen at " + host.with_port(port).text());
  }
  throw Failure(TUTTI_SYSTEM_ERROR,
                fmt::format("all {} ports of the setting `ports` are busy; each process needs one",
                            ports.size()));
}

std::shared_ptr<Service> Service::get(std::span<const int> cpus) {
  auto& shared = per_process<SharedService>();
  const std::lock_guard lock(shared.mutex);
  std::shared_ptr<Service> service = shared.service.lock();
  if (!service) shared.service = service = std::make_shared<Service>(cpus);
  return service;
}

Service::Service(std::span<const int> cpus) {
  // tutti-info finds a job by these names.
  const Address name{Address::Family::local,
                     fmt::format("tutti-{}-{:x}", getpid(), random_number())};
  if (Descriptor socket = listen_at(name)) {
    local_ = std::make_shared<Listener>(Listener{name, std::move(socket)});
    listeners_.push_back(local_);
  } else if (errno == EMFILE || errno == ENFILE) {
    throw system_failure("open a socket");
  }
  thread_ = start_thread("tutti-service", cpus, [this] { run(); });
}

Service::~Service() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  doorbell_.ring();
  thread_.join();
}

std::shared_ptr<const Listener> Service::listen(const Address& host, std::span<const int> ports) {
  const std::lock_guard lock(mutex_);
  for (const auto& held : listeners_) {
    auto listener = held.lock();
    if (!listener || !(ports.empty() || std::ranges::count(ports, listener->address.port) > 0)) {
      continue;
    }
    if (listener->address.with_port(0) == host) return listener;
  }
  auto listener = std::make_shared<const Listener>(open_listener(host, ports));
  listeners_.push_back(listener);
  doorbell_.ring();
  return listener;
}

ByteStream Service::connect_in_process() {
  invariant(is_current_thread(), "only the service thread connects within the process");
  auto [near, far] = ByteStream::pair_in_process();
  callers_in_process_.emplace_back(std::move(far));
  return std::move(near);
}

void Service::open(const std::shared_ptr<Handler>& handler) {
  std::unique_lock lock(mutex_);
  handlers_[key_of(*handler)] = handler;
  lock.unlock();
  handler->on_open();
}

void Service::close(const Handler& handler, const std::shared_ptr<Handler>& successor) {
  auto closed = std::make_shared<std::promise<void>>();
  const std::future<void> done = closed->get_future();
  enqueue(nullptr, std::make_unique<OneShot>([this, key = key_of(handler), successor, closed] {
            jobs_.remove_if([&](const Job& job) { return job.handler == key; });
            const std::lock_guard lock(mutex_);
            handlers_.erase(key);
            if (successor) handlers_[key] = successor;
            closed->set_value();
          }));
  done.wait();
}

void Service::report_silence(const Handler& witness) {
  for (const auto& handler : all_handlers()) {
    if (handler.get() != &witness) handler->on_silence_elsewhere();
  }
}

void Service::post(const Handler& handler, std::function<void()> task) {
  post(handler, std::make_unique<OneShot>(std::move(task)));
}

void Service::post(const Handler& handler, std::unique_ptr<Task> task) {
  enqueue(&handler, std::move(task));
}

// What one turn posts runs in the next, and the listeners are read between the two.
void Service::post_after_callers(const Handler& handler, std::function<void()> task) {
  post(handler, [this, &handler, task = std::move(task)] { post(handler, task); });
}

void Service::answer(const Handler& handler, FrameStream frames, const Frame& frame,
                     std::function<void(ByteStream)> then) {
  post(handler, std::make_unique<Answer>(std::move(frames), frame, std::move(then)));
}

bool Service::is_current_thread() const { return std::this_thread::get_id() == thread_.get_id(); }

void Service::enqueue(const Handler* handler, std::unique_ptr<Task> task) {
  const std::lock_guard lock(mutex_);
  if (posted_.empty()) doorbell_.ring();
  posted_.push_back({handler != nullptr ? key_of(*handler) : no_handler, handler, std::move(task)});
}

void Service::run() {
  for (;;) {
    try {
      take_turn();
    } catch (const std::exception&) {
      // Memory has run out, and callers would find this process silent.
      const Failure failure = current_failure();
      for (const auto& handler : all_handlers()) handler->fail_here(failure);
      poll_for({}, tick_seconds);
    }
    const std::lock_guard lock(mutex_);
    if (stopping_) return;
  }
}

void Service::take_turn() {
  std::vector<std::shared_ptr<const Listener>> listeners;
  {
    const std::lock_guard lock(mutex_);
    doorbell_.clear();
    if (stopping_) return;
    jobs_.splice(jobs_.end(), posted_);
    std::erase_if(listeners_, [](const auto& held) { return held.expired(); });
    for (const auto& held : listeners_) {
      if (auto listener = held.lock()) listeners.push_back(std::move(listener));
    }
  }

  const double time = clock_.read();
  const bool tick = time >= last_tick_ + tick_seconds;
  if (tick) last_tick_ = time;
  for (auto job = jobs_.begin(); job != jobs_.end();) {
    const bool due = job->due || (tick && job->task->wants_tick(time));
    job = due && advance(*job, time) ? jobs_.erase(job) : std::next(job);
  }

  wait(listeners);
  for (FrameStream& caller : std::exchange(callers_in_process_, {})) {
    if (std::optional<Frame> frame = caller.receive(Acceptor::max_frame_bytes)) {
      receive({std::move(caller), std::move(*frame)});
    }
  }
  for (Incoming& visit : acceptor_.collect(clock_.read())) receive(std::move(visit));
}

// Marks the jobs that are due, and accepts callers.
void Service::wait(std::span<const std::shared_ptr<const Listener>> listeners) {
  // A listener whose caller could not be accepted would fire again at once.
  const bool accepts = clock_.read() >= accept_again_at_;
  if (!accepts) listeners = {};
  double seconds = accepts && acceptor_.empty() ? forever : tick_seconds;
  if (!callers_in_process_.empty()) seconds = 0;

  // poll refuses more entries than `ulimit -n`, even such as have no descriptor.
  std::vector<pollfd> entries;
  std::vector<Job*> polled;
  for (Job& job : jobs_) {
    const pollfd entry = job.task->entry();
    job.due = entry.revents != 0;
    seconds = std::min(seconds, job.due ? 0 : job.task->longest_sleep());
    if (entry.fd < 0) continue;
    entries.push_back(entry);
    polled.push_back(&job);
  }
  for (const auto& listener : listeners) entries.push_back({listener->socket.get(), POLLIN, 0});
  acceptor_.add_entries(entries);
  entries.push_back(doorbell_.entry());
  poll_for(entries, seconds);

  auto entry = entries.begin();
  for (Job* job : polled) job->due = (entry++)->revents != 0;
  const double paused_until = accept_again_at_;
  for (const auto& listener : listeners) {
    if ((entry++)->revents != 0) admit(*listener);
  }
  if (accepts && accept_again_at_ == paused_until) accept_shortage_.end(clock_.read());
}

void Service::admit(const Listener& listener) {
  const double time = clock_.read();
  try {
    acceptor_.admit(listener.socket, time);
  } catch (const SystemFailure& failure) {
    accept_again_at_ = time + tick_seconds;
    for (const auto& handler : all_handlers()) {
      if (!accept_shortage_.should_retry(failure, time, handler->shortage_timeout(failure))) {
        handler->fail_here(failure);
      }
    }
  }
}

bool Service::advance(Job& job, double time) {
  if (job.owner == nullptr) return job.task->advance(time);
  const std::shared_ptr<Handler> handler = find(job.handler);
  if (handler.get() != job.owner) return true;
  try {
    return job.task->advance(time);
  } catch (const std::exception&) {
    handler->fail_here(current_failure());
    return true;
  }
}

void Service::receive(Incoming visit) {
  Request request;
  try {
    request = decode<Request>(visit.frame.body);
  } catch (const Malformed&) {
    return visit.reject();
  }
  if (request.purpose == Purpose::rosters) return list_rosters(std::move(visit));
  if (request.purpose == Purpose::join) return show_in(request, std::move(visit));
  const std::shared_ptr<Handler> handler = find({request.communicator, request.to});
  if (!handler || !visit.frame.verify(handler->roster().key)) return visit.reject();
  handler->serve(request, std::move(visit.frames), visit.frame.session_key(handler->roster().key));
}

void Service::show_in(const Request& request, Incoming visit) {
  for (const auto& handler : all_handlers()) {
    const Key& key = handler->roster().join_key.key;
    if (key.empty() || !visit.frame.verify(key) || handler->sender().fenced) continue;
    return handler->serve(request, std::move(visit.frames), visit.frame.session_key(key));
  }
  visit.reject();
}

// A roster holds its job's key, so only this process's own user, or root, may have it.
void Service::list_rosters(Incoming visit) {
  const Descriptor& socket = visit.frames.socket();
  const uid_t user = credentials_of(socket.get()).uid;
  if (local_address(socket) || (user != geteuid() && user != 0)) return visit.reject();
  std::vector<FlatRoster> rosters;
  for (const auto& handler : all_handlers()) rosters.push_back(FlatRoster::from(handler->roster()));
  const Frame frame(visit.frame.session_key({}),
                    encode(RosterList{std::move(rosters), ListedInit::all()}));
  enqueue(nullptr, std::make_unique<Answer>(std::move(visit.frames), frame, nullptr));
}

std::shared_ptr<Handler> Service::find(HandlerKey key) {
  const std::lock_guard lock(mutex_);
  const auto found = handlers_.find(key);
  return found == handlers_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Handler>> Service::all_handlers() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Handler>> handlers;
  handlers.reserve(handlers_.size());
  for (const auto& [key, handler] : handlers_) handlers.push_back(handler);
  return handlers;
}

}  // namespace tutti
