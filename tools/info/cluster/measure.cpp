// The ends take turns to ask for data, and the one that asks holds the clock. It asks for nothing
// more until all has come, so no backlog builds up in front of a slow link.
#include "tools/info/cluster/measure.hpp"

#include <thread>

#include "lib/modules/loader.hpp"
#include "tools/info/cluster/route.hpp"

namespace tutti::info::cluster {
namespace {

// A request is a number of bytes, or one of these.
constexpr uint64_t end_of_turn = 0;
constexpr uint64_t echo = 1;

constexpr size_t buffer_bytes = 4 << 20;
// Too large to be sent eagerly, so every burst takes a round trip for the request and the data, and
// another for the rendezvous.
constexpr uint64_t least_burst = 64 << 10;
constexpr uint64_t most_burst = uint64_t{16} << 30;

class Meter {
 public:
  Meter(const Communicator& job, int peer, uint64_t id, const Limits& limits)
      : peer_(peer), limits_(limits), comm_(open(job, id, limits)) {}

  Reading run() && {
    try {
      reach_peer();
      const bool goes_first = comm_.rank() < peer_;
      if (!goes_first) answer();
      ask();
      if (goes_first) answer();
    } catch (const Failure& failure) {
      reading_.problem = failure.what();
      read_path();
      comm_.abort(reading_.problem);
    }
    try {
      comm_.destroy();
    } catch (const Failure&) {
      // The reading is complete, or has its problem already.
    }
    return std::move(reading_);
  }

 private:
  // The roster keeps all the job's ranks, since a link's number of connections depends on theirs.
  static Communicator& open(const Communicator& job, uint64_t id, const Limits& limits) {
    Roster roster = job.control().roster();
    roster.id = id;
    roster.key = derive_key({roster.key, "pair", std::to_string(id)});
    roster.name.clear();
    Settings settings = job.control().settings;
    settings.timeout = settings.silence = limits.timeout;
    return *Communicator::create(
        job.service(), ControlPlane::open(*job.service(), std::move(roster), std::move(settings)));
  }

  [[noreturn]] void fail(const std::string& why) {
    reading_.is_cause = true;
    throw Failure(TUTTI_TIMEOUT, why);
  }

  [[nodiscard]] std::string host_of(int rank) const {
    return comm_.control().roster().card(rank).host_name;
  }

  // Both ends dial, since a job needs both ways. The peer refuses until it has opened its end.
  void reach_peer() {
    const double deadline = now() + limits_.timeout;
    for (double pause = 1e-3;; pause = std::min(2 * pause, max_sleep_seconds)) {
      const RpcResult result = comm_.control().endpoint.ping_and_wait(peer_, deadline - now());
      comm_.check();
      if (result.is_answered()) return;
      if (now() + 2 * pause >= deadline) {
        fail(fmt::format("{} cannot reach {}; tried {}", host_of(comm_.rank()), host_of(peer_),
                         result.attempts));
      }
      std::this_thread::sleep_for(as_duration(pause));
    }
  }

  void read_path() {
    if (!reading_.transport.empty()) return;
    LinkPath path = comm_.control().endpoint.connector.path_to(peer_);
    reading_.transport = path.transport;
    reading_.fallback = path.fallback;
    // A module's sockets carry no data.
    if (path.transport != tcp_name) path.connections.clear();
    for (const auto& [near_end, far_end] : path.connections) {
      if (const auto port = find_route(near_end, far_end)) path.ports.push_back(*port);
    }
    for (const auto& [name, mtu] : path.ports) {
      if (std::ranges::count(reading_.ports.names, name) > 0) continue;
      reading_.ports.names.push_back(name);
      reading_.ports.mtus.push_back(mtu);
    }
  }

  uint64_t move_number(Transfer::Kind kind, uint64_t number = 0) {
    const Block block{reinterpret_cast<std::byte*>(&number), 1};
    run_transfer(comm_, {.kind = kind,
                         .dtype = TUTTI_UINT64,
                         .peer = peer_,
                         .block = block,
                         .timeout = std::max(deadline_ - now(), max_sleep_seconds)});
    return number;
  }

  // Returns false at the deadline. The transfers share one buffer, since nobody reads the bytes.
  bool move_burst(Transfer::Kind kind, uint64_t bytes, double timeout) {
    const WorkHandle work = comm_.new_work();
    for (uint64_t moved = 0; moved < bytes; moved += buffer_bytes) {
      const Block block{buffer_.data(), std::min<size_t>(bytes - moved, buffer_bytes)};
      work->add(
          Transfer{.kind = kind, .peer = peer_, .tag = 1, .block = block, .timeout = timeout});
    }
    comm_.post(*work);
    return comm_.wait(*work, deadline_);
  }

  void answer() {
    deadline_ = now() + 2 * limits_.turn() + 1;  // The end that asks should fail first.
    while (const uint64_t request = move_number(Transfer::Kind::receive)) {
      if (request > most_burst) throw Malformed();
      if (request == echo) {
        move_number(Transfer::Kind::send, echo);
      } else if (!move_burst(Transfer::Kind::send, request, forever)) {
        throw Failure(TUTTI_TIMEOUT, host_of(peer_) + " has not taken the data that it asked for");
      }
    }
  }

  void ask() {
    const double stop_at = now() + limits_.turn();
    deadline_ = stop_at + limits_.turn();
    time_echo();  // The first one waits for the link to be made.
    read_path();
    measure_round_trip(stop_at);
    measure_rate(stop_at);
    move_number(Transfer::Kind::send, end_of_turn);
  }

  double time_echo() {
    const double start = now();
    move_number(Transfer::Kind::send, echo);
    move_number(Transfer::Kind::receive);
    return now() - start;
  }

  void measure_round_trip(double stop_at) {
    constexpr int least_echoes = 5;
    const double until = now() + limits_.seconds / 10;
    reading_.round_trip = time_echo();
    for (int echoes = 1; now() < (echoes < least_echoes ? stop_at : until); ++echoes)
      reading_.round_trip = std::min(reading_.round_trip, time_echo());
  }

  // The seconds for which the link was busy with the bytes.
  double time_burst(uint64_t bytes) {
    const double start = now();
    move_number(Transfer::Kind::send, bytes);
    bool has_come = false;
    try {
      has_come = move_burst(Transfer::Kind::receive, bytes, limits_.timeout);
    } catch (const Failure& failure) {
      if (failure.status() != TUTTI_TIMEOUT) throw;
    }
    if (!has_come) {
      fail(
          fmt::format("small messages pass from {} to {}, but large ones do not; look for an MTU "
                      "that differs along the path",
                      host_of(peer_), host_of(comm_.rank())));
    }
    const double seconds = now() - start;
    return std::max(seconds - 2 * reading_.round_trip, seconds / 4);
  }

  // Bursts grow until one is long beside the round trip. That also takes TCP through its slow
  // start, and empties a shaper's bucket. The result is the median of the next three.
  void measure_rate(double stop_at) {
    const double target =
        std::max(limits_.seconds / 5, std::min(8 * reading_.round_trip, limits_.timeout / 5));
    uint64_t bytes = least_burst;
    double seconds = time_burst(bytes);
    while (seconds < target / 2 && 4 * bytes <= most_burst && now() < stop_at) {
      bytes *= 4;
      seconds = time_burst(bytes);
    }
    std::vector<double> rates;
    while (rates.size() < 3 && now() < stop_at) {
      bytes = std::clamp(uint64_t(double(bytes) * std::min(target / seconds, 4.0)), least_burst,
                         most_burst);
      seconds = time_burst(bytes);
      rates.push_back(double(bytes) / seconds);
    }
    if (rates.empty()) rates.push_back(double(bytes) / seconds);
    reading_.rate = quantile(rates, 0.5);
    reading_.spread = std::ranges::max(rates) / std::ranges::min(rates);
  }

  const int peer_;
  const Limits limits_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(buffer_bytes);
  Communicator& comm_;
  double deadline_ = 0;
  Reading reading_;
};

}  // namespace

Reading measure(const Communicator& job, int peer, uint64_t id, const Limits& limits) {
  return Meter(job, peer, id, limits).run();
}

void run_transfer(Communicator& comm, const Transfer& transfer) {
  WorkHandle work = comm.new_work();
  work->add(transfer);
  comm.run(std::move(work));
}

}  // namespace tutti::info::cluster
