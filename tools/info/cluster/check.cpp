// Rank 0 gives orders, and the other ranks answer. That takes only the links to rank 0, which init
// has proved, whereas a collective would need links that may be broken.
//
// The ranks init twice. The first communicator has the default settings, so that init refuses no
// difference, and carries the orders. The second has the user's, and so the links of a real job.
#include "tools/info/cluster/check.hpp"

#include <fmt/format.h>
#include <sys/resource.h>

#include <ranges>

#include "lib/bootstrap/bootstrap.hpp"
#include "tools/info/cluster/judge.hpp"
#include "tools/info/cluster/profile.hpp"

namespace tutti::info::cluster {
namespace {

constexpr size_t max_message = 1 << 20;
// The ranks begin the second init together, so it need not wait for one that starts late.
constexpr double second_init_seconds = 60;
// For each of the two passes that measure slow pairs again. A host that is slow in more pairs than
// this is slow beyond doubt.
constexpr size_t max_extra_rounds = 16;

struct Order {
  enum class Kind : uint8_t { describe, init, measure, leave };

  Kind kind = Kind::leave;
  std::vector<std::string> differing;  // For `init`: the settings that it would refuse.
  // For `measure`.
  int32_t peer = 0;
  uint64_t id = 0;
  Limits limits;
  bool has_links = false;  // Whether the second init has succeeded on all ranks.

  auto fields() { return std::tie(kind, differing, peer, id, limits, has_links); }
};

void send_message(Communicator& comm, int peer, Bytes bytes) {
  run_transfer(comm,
               {.peer = peer, .block = {bytes.data(), bytes.size()}, .timeout = comm.timeout()});
}

Bytes receive_message(Communicator& comm, int peer, double timeout) {
  size_t size = 0;
  tutti_dtype dtype{};
  run_transfer(comm, {.kind = Transfer::Kind::probe,
                      .peer = peer,
                      .probed_count = &size,
                      .probed_dtype = &dtype,
                      .timeout = timeout});
  if (size > max_message) throw Malformed();
  Bytes bytes(size);
  run_transfer(comm, {.kind = Transfer::Kind::receive,
                      .peer = peer,
                      .block = {bytes.data(), size},
                      .timeout = timeout});
  return bytes;
}

// The report has the failures that matter.
struct DestroyQuietly {
  void operator()(Communicator* comm) const try { comm->destroy(); } catch (const Failure&) {
  }
};
using Owned = std::unique_ptr<Communicator, DestroyQuietly>;

Owned join(const Config& config) {
  Settings settings = Settings::resolve(&config);
  settings.cards_from_root = true;
  const std::shared_ptr<Service> service = shared_in_process<Service>(settings.cpus);
  return Owned(Communicator::create(service, join_job(settings, *service)));
}

// Rank 0 needs three descriptors for each rank. The others get their limit back, since it decides
// how many connections a link has.
Owned join_with_more_descriptors(const Config& config) {
  rlimit given{};
  getrlimit(RLIMIT_NOFILE, &given);
  const rlimit raised{given.rlim_max, given.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  Owned comm = join(config);
  if (comm->rank() != 0) setrlimit(RLIMIT_NOFILE, &given);
  return comm;
}

// One rank's part in the check, rank 0's too.
class Worker {
 public:
  [[nodiscard]] Communicator& orders() const { return *orders_; }
  [[nodiscard]] const Communicator& links() const { return *links_; }

  Bytes carry_out(const Order& order) {
    if (order.kind == Order::Kind::describe) return encode(settings_.profile());
    if (order.kind == Order::Kind::init) return encode(init(order.differing));
    // From now on, long waits are normal, and the report has the failures.
    if (orders_->control().settings.verbosity <= TUTTI_LOG_WARN)
      set_log_callback([](void*, tutti_log_level, const char*) {}, nullptr);
    if (order.peer < 0 || order.peer >= orders_->size() || (order.has_links && !links_))
      throw Malformed();
    return encode(
        measure(order.has_links ? *links_ : *orders_, order.peer, order.id, order.limits));
  }

  void serve() {
    for (;;) {
      const auto order = decode<Order>(receive_message(*orders_, 0, forever));
      if (order.kind == Order::Kind::leave) return;
      send_message(*orders_, 0, carry_out(order));
    }
  }

 private:
  // Returns the error, if there is one.
  std::string init(std::span<const std::string> differing) try {
    Config config = settings_.for_links(differing);
    config.set("timeout", fmt::format("{}", std::min(orders_->timeout(), second_init_seconds)));
    links_ = join(config);
    return {};
  } catch (const Failure& failure) {
    return failure.what();
  }

  const OwnSettings settings_;
  const Owned orders_ = join_with_more_descriptors(settings_.for_meeting());
  Owned links_;
};

// Hosts that share a name, as containers may, get their first rank's number too.
std::vector<HostRanks> list_hosts(const Roster& roster) {
  std::vector<HostRanks> hosts;
  std::map<uint64_t, size_t> indices;
  std::map<std::string, int> uses;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const Card& card = roster.card(rank);
    const auto [entry, is_new] = indices.try_emplace(card.host, hosts.size());
    if (is_new) ++uses[hosts.emplace_back(HostRanks{card.host_name}).name];
    hosts[entry->second].ranks.push_back(rank);
  }
  for (HostRanks& host : hosts) {
    if (uses[host.name] > 1) host.name += fmt::format("#{}", host.ranks.front());
  }
  return hosts;
}

void record(Pair& pair, const std::array<Reading, 2>& ends) {
  const auto weight = [](const Reading& end) { return end.is_cause + !end.problem.empty(); };
  const std::string& problem = std::ranges::max_element(ends, {}, weight)->problem;
  if (!problem.empty()) pair.samples.clear();
  pair.was_tried = true;
  pair.problem = problem;
  for (const int end : {0, 1}) {
    if (ends[end].transport.empty()) continue;
    pair.transport = ends[end].transport;
    pair.fallback = ends[end].fallback;
    pair.ports[end] = ends[end].ports;
  }
  if (!problem.empty()) return;
  pair.samples.push_back({std::min(ends[0].round_trip, ends[1].round_trip) / 2,
                          {ends[1].rate, ends[0].rate},
                          std::max(ends[0].spread, ends[1].spread)});
}

class Leader {
 public:
  Leader(Worker& worker, const Limits& limits, int local_rank)
      : worker_(worker),
        comm_(worker.orders()),
        limits_(limits),
        local_rank_(local_rank),
        survey_{list_hosts(comm_.control().roster()), std::vector<Profile>(comm_.size())} {
    for (int rank = 0; rank < comm_.size(); ++rank) present_.insert(rank);
  }

  // A rank that waits for an order pings rank 0, so ranks leave as soon as they have done their
  // part.
  Survey run() && {
    for (const auto& [rank, answer] : ask_all({Order::Kind::describe}, comm_.timeout()))
      survey_.profiles[rank] = decode<Profile>(answer);
    init_links();
    keep_on_each_host(2);
    measure_within_hosts();
    keep_on_each_host(1);
    measure_between_hosts();
    measure_slow_pairs_again();
    keep_on_each_host(0);
    return std::move(survey_);
  }

 private:
  // A rank that is lost gets an error in its profile, gives no answer, and gets no more orders.
  void with_rank(int rank, const std::function<void()>& action) try {
    if (present_.contains(rank)) action();
  } catch (const Failure& failure) {
    comm_.check();
    survey_.profiles[rank].errors.emplace_back(failure.what());
    present_.erase(rank);
  }

  std::map<int, Bytes> ask(const std::map<int, Order>& orders, double timeout) {
    for (const auto& order : orders) {
      const int rank = order.first;
      if (rank != 0) with_rank(rank, [&] { send_message(comm_, rank, encode(order.second)); });
    }
    std::map<int, Bytes> answers;
    for (const auto& order : orders) {
      const int rank = order.first;
      with_rank(rank, [&] {
        answers[rank] =
            rank == 0 ? worker_.carry_out(order.second) : receive_message(comm_, rank, timeout);
      });
    }
    return answers;
  }

  std::map<int, Bytes> ask_all(const Order& order, double timeout) {
    std::map<int, Order> orders;
    for (const int rank : present_) orders[rank] = order;
    return ask(orders, timeout);
  }

  // Counts round the host's ranks, from the one that measures.
  [[nodiscard]] int rank_on(const HostRanks& host, size_t index) const {
    return host.ranks[(local_rank_ + index) % host.ranks.size()];
  }

  void keep_on_each_host(size_t count) {
    for (const HostRanks& host : survey_.hosts) {
      for (size_t index = count; index < host.ranks.size(); ++index) {
        const int rank = rank_on(host, index);
        if (rank != 0) with_rank(rank, [&] { send_message(comm_, rank, encode(Order())); });
        present_.erase(rank);
      }
    }
  }

  // The settings that must agree, and in which some rank differs or has a bad value.
  [[nodiscard]] std::vector<std::string> find_refused_settings() const {
    std::map<std::string, std::map<std::string, int>> counts;
    for (const Profile& profile : survey_.profiles) {
      for (const Property& its : profile.properties) {
        if (its.must_agree) ++counts[its.name][its.value];
      }
    }
    std::vector<std::string> keys;
    for (const auto& [key, by_value] : counts) {
      if (by_value.begin()->second != comm_.size()) keys.push_back(key);
    }
    return keys;
  }

  void init_links() {
    const Order order{Order::Kind::init, find_refused_settings()};
    has_links_ = true;
    // The ranks that fail mostly quote one cause, so the first of them is enough.
    for (const auto& [rank, answer] : ask_all(order, 2 * second_init_seconds)) {
      const auto error = decode<std::string>(answer);
      if (error.empty() || !std::exchange(has_links_, false)) continue;
      survey_.profiles[rank].errors.push_back(
          "init fails, so the links are measured with the default settings: " + error);
    }
    for (int rank = 0; has_links_ && rank < comm_.size(); ++rank) {
      const Card& card = worker_.links().control().roster().card(rank);
      survey_.profiles[rank].properties.push_back(
          {"usable transports", fmt::format("{}", fmt::join(card.transports, ","))});
    }
  }

  [[nodiscard]] std::array<int, 2> ranks_of(const Pair& pair) const {
    return {rank_on(survey_.hosts[pair.hosts[0]], 0),
            rank_on(survey_.hosts[pair.hosts[1]], pair.is_local() ? 1 : 0)};
  }

  void measure_round(std::span<const size_t> round) {
    std::map<int, Order> orders;
    for (const size_t index : round) {
      const auto [one, other] = ranks_of(survey_.pairs[index]);
      if (!present_.contains(one) || !present_.contains(other)) continue;
      orders[one] = {Order::Kind::measure, {}, other, random_number(), limits_, has_links_};
      (orders[other] = orders[one]).peer = one;
    }
    const std::map<int, Bytes> answers = ask(orders, limits_.pair());
    const auto reading_of = [&](int rank) -> Reading {
      if (answers.contains(rank)) return decode<Reading>(answers.at(rank));
      if (present_.contains(rank)) return {};
      return {.problem = fmt::format("rank {} has left the check", rank), .is_cause = true};
    };
    for (const size_t index : round) {
      const auto [one, other] = ranks_of(survey_.pairs[index]);
      record(survey_.pairs[index], {reading_of(one), reading_of(other)});
    }
  }

  void measure_within_hosts() {
    std::vector<size_t> round;
    for (int host = 0; host < std::ssize(survey_.hosts); ++host) {
      if (survey_.hosts[host].ranks.size() < 2) continue;
      round.push_back(survey_.pairs.size());
      survey_.pairs.push_back({{host, host}});
    }
    measure_round(round);
  }

  void measure_between_hosts() {
    std::vector<size_t> all;
    for (int one = 0; one < std::ssize(survey_.hosts); ++one) {
      for (int other = one + 1; other < std::ssize(survey_.hosts); ++other) {
        all.push_back(survey_.pairs.size());
        survey_.pairs.push_back({{one, other}});
      }
    }
    for (std::vector<size_t>& round : schedule(survey_, all)) {
      const std::map<int, std::string> given_up = find_hopeless_hosts(survey_);
      std::erase_if(round, [&](size_t index) {
        Pair& pair = survey_.pairs[index];
        for (const int host : pair.hosts) {
          if (given_up.contains(host))
            pair.problem = "not tried, since other pairs have failed: " + given_up.at(host);
        }
        return !pair.problem.empty();
      });
      measure_round(round);
    }
  }

  // In the second pass a pair runs alone, if few are left, since pairs may share a switch's uplink.
  void measure_slow_pairs_again() {
    for (const bool is_last : {false, true}) {
      const std::vector<size_t> slow = find_slow_pairs(survey_);
      if (is_last && slow.size() <= max_extra_rounds) {
        for (const size_t& index : slow) measure_round({&index, 1});
        return;
      }
      const std::vector<std::vector<size_t>> rounds = schedule(survey_, slow);
      for (const auto& round : rounds | std::views::take(max_extra_rounds)) measure_round(round);
    }
  }

  Worker& worker_;
  Communicator& comm_;
  const Limits limits_;
  const int local_rank_;
  Survey survey_;
  std::set<int> present_;
  bool has_links_ = false;
};

}  // namespace

std::optional<Survey> check(const Limits& limits, int local_rank) {
  Worker worker;
  if (worker.orders().rank() == 0) return Leader(worker, limits, local_rank).run();
  worker.serve();
  return std::nullopt;
}

}  // namespace tutti::info::cluster
