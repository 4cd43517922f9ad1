#include "lib/control/service.hpp"

#include <unistd.h>

#include <cerrno>
#include <future>

#include "lib/os/log.hpp"
#include "lib/os/thread.hpp"
#include "lib/os/invariant.hpp"

namespace tutti {
namespace {

constexpr double tick_seconds = Errand::tick_seconds;
// What the service does for no desk.
constexpr std::pair<uint64_t, int> no_desk{0, -1};

class Task final : public Errand {
 public:
  explicit Task(std::function<void()> body) : body_(std::move(body)) {}
  [[nodiscard]] pollfd entry() const override { return {-1, 0, 0}; }
  bool advance(double /*time*/) override {
    body_();
    return true;
  }

 private:
  std::function<void()> body_;
};

class Answer final : public Errand {
 public:
  Answer(Channel channel, const Frame& frame, std::function<void(Stream)> then)
      : channel_(std::move(channel)), then_(std::move(then)) {
    channel_.send(frame);
  }

  [[nodiscard]] pollfd entry() const override { return channel_.entry(); }

  bool advance(double time) override {
    deadline_ = std::min(deadline_, time + 10);
    const bool written = channel_.flush();
    if (!written && !channel_.ended() && time < deadline_) return false;
    if (then_) then_(written ? std::move(channel_.stream()) : Stream());
    return true;
  }

 private:
  Channel channel_;
  std::function<void(Stream)> then_;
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

Stream Service::connect_in_process() {
  invariant(is_current_thread(), "only the service thread connects within the process");
  auto [near, far] = Stream::pair_in_process();
  callers_in_process_.emplace_back(std::move(far));
  return std::move(near);
}

void Service::open(const std::shared_ptr<Desk>& desk) {
  std::unique_lock lock(mutex_);
  desks_[key_of(*desk)] = desk;
  lock.unlock();
  desk->on_open();
}

void Service::close(const Desk& desk, const std::shared_ptr<Desk>& successor) {
  auto closed = std::make_shared<std::promise<void>>();
  const std::future<void> done = closed->get_future();
  enqueue(nullptr, std::make_unique<Task>([this, key = key_of(desk), successor, closed] {
            jobs_.remove_if([&](const Job& job) { return job.desk == key; });
            const std::lock_guard lock(mutex_);
            desks_.erase(key);
            if (successor) desks_[key] = successor;
            closed->set_value();
          }));
  done.wait();
}

void Service::report_silence(const Desk& witness) {
  for (const auto& desk : all_desks()) {
    if (desk.get() != &witness) desk->on_silence_elsewhere();
  }
}

void Service::post(const Desk& desk, std::function<void()> task) {
  post(desk, std::make_unique<Task>(std::move(task)));
}

void Service::post(const Desk& desk, std::unique_ptr<Errand> errand) {
  enqueue(&desk, std::move(errand));
}

// What one turn posts runs in the next, and the listeners are read between the two.
void Service::post_after_callers(const Desk& desk, std::function<void()> task) {
  post(desk, [this, &desk, task = std::move(task)] { post(desk, task); });
}

void Service::answer(const Desk& desk, Channel channel, const Frame& frame,
                     std::function<void(Stream)> then) {
  post(desk, std::make_unique<Answer>(std::move(channel), frame, std::move(then)));
}

bool Service::is_current_thread() const { return std::this_thread::get_id() == thread_.get_id(); }

void Service::enqueue(const Desk* desk, std::unique_ptr<Errand> errand) {
  const std::lock_guard lock(mutex_);
  if (posted_.empty()) doorbell_.ring();
  posted_.push_back({desk != nullptr ? key_of(*desk) : no_desk, desk, std::move(errand)});
}

void Service::run() {
  for (;;) {
    try {
      take_turn();
    } catch (const std::exception&) {
      // Memory has run out, and callers would find this process silent.
      const Failure failure = current_failure();
      for (const auto& desk : all_desks()) desk->fail_here(failure);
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
    const bool due = job->due || (tick && job->errand->wants_tick(time));
    job = due && advance(*job, time) ? jobs_.erase(job) : std::next(job);
  }

  wait(listeners);
  for (Channel& caller : std::exchange(callers_in_process_, {})) {
    if (std::optional<Frame> frame = caller.receive(Reception::max_frame_bytes)) {
      receive({std::move(caller), std::move(*frame)});
    }
  }
  for (Visit& visit : reception_.collect(clock_.read())) receive(std::move(visit));
}

// Marks the jobs that are due, and accepts callers.
void Service::wait(std::span<const std::shared_ptr<const Listener>> listeners) {
  // A listener whose caller could not be accepted would fire again at once.
  const bool accepts = clock_.read() >= accept_again_at_;
  if (!accepts) listeners = {};
  double seconds = accepts && reception_.empty() ? forever : tick_seconds;
  if (!callers_in_process_.empty()) seconds = 0;

  // poll refuses more entries than `ulimit -n`, even such as have no descriptor.
  std::vector<pollfd> entries;
  std::vector<Job*> polled;
  for (Job& job : jobs_) {
    const pollfd entry = job.errand->entry();
    job.due = entry.revents != 0;
    seconds = std::min(seconds, job.due ? 0 : job.errand->longest_sleep());
    if (entry.fd < 0) continue;
    entries.push_back(entry);
    polled.push_back(&job);
  }
  for (const auto& listener : listeners) entries.push_back({listener->socket.get(), POLLIN, 0});
  reception_.add_entries(entries);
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
    reception_.admit(listener.socket, time);
  } catch (const SystemFailure& failure) {
    accept_again_at_ = time + tick_seconds;
    for (const auto& desk : all_desks()) {
      if (!accept_shortage_.endure(failure, time, desk->patience_with(failure))) {
        desk->fail_here(failure);
      }
    }
  }
}

bool Service::advance(Job& job, double time) {
  if (job.owner == nullptr) return job.errand->advance(time);
  const std::shared_ptr<Desk> desk = find(job.desk);
  if (desk.get() != job.owner) return true;
  try {
    return job.errand->advance(time);
  } catch (const std::exception&) {
    desk->fail_here(current_failure());
    return true;
  }
}

void Service::receive(Visit visit) {
  Request request;
  try {
    request = decode<Request>(visit.frame.body);
  } catch (const Malformed&) {
    return visit.turn_away();
  }
  if (request.purpose == Purpose::rosters) return list_rosters(std::move(visit));
  if (request.purpose == Purpose::join) return show_in(request, std::move(visit));
  const std::shared_ptr<Desk> desk = find({request.communicator, request.to});
  if (!desk || !visit.frame.sealed_with(desk->roster().key)) return visit.turn_away();
  desk->serve(request, std::move(visit.channel), visit.frame.session_key(desk->roster().key));
}

void Service::show_in(const Request& request, Visit visit) {
  for (const auto& desk : all_desks()) {
    const Key& key = desk->roster().door.key;
    if (key.empty() || !visit.frame.sealed_with(key) || desk->standing().retired) continue;
    return desk->serve(request, std::move(visit.channel), visit.frame.session_key(key));
  }
  visit.turn_away();
}

// A roster holds its job's key, so only this process's own user, or root, may have it.
void Service::list_rosters(Visit visit) {
  const Descriptor& socket = visit.channel.socket();
  const uid_t user = credentials_of(socket.get()).uid;
  if (local_address(socket) || (user != geteuid() && user != 0)) return visit.turn_away();
  std::vector<FlatRoster> rosters;
  for (const auto& desk : all_desks()) rosters.push_back(FlatRoster::from(desk->roster()));
  const Frame frame(visit.frame.session_key({}),
                    encode(Listing{std::move(rosters), ListedInit::all()}));
  enqueue(nullptr, std::make_unique<Answer>(std::move(visit.channel), frame, nullptr));
}

std::shared_ptr<Desk> Service::find(DeskKey key) {
  const std::lock_guard lock(mutex_);
  const auto found = desks_.find(key);
  return found == desks_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Desk>> Service::all_desks() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Desk>> desks;
  desks.reserve(desks_.size());
  for (const auto& [key, desk] : desks_) desks.push_back(desk);
  return desks;
}

}  // namespace tutti
