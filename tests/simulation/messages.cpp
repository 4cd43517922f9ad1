// A job of sends, receives and probes. Each rank drives the real conversations as P2pLane does.
//
// The program is safe in MPI's sense: messages are numbered, and a rank waits for one only after it
// has posted its part in all that come before. So it must finish even if no send is buffered.
#include <map>

#include "lib/engine/p2p/match_queue.hpp"
#include "lib/reduce/types.hpp"
#include "tests/simulation/device_end.hpp"
#include "tests/simulation/flow.hpp"
#include "tests/simulation/jobs.hpp"
#include "tests/simulation/network.hpp"

namespace tutti::simulation {
namespace {

// In seconds of a rank's own clock. That makes small steps at random moments, and large ones only
// when nothing can move.
constexpr double long_timeout = 1e9;

class MessageJob {
 public:
  MessageJob(uint64_t seed, Coverage& coverage)
      : world_(seed, coverage),
        dice_(world_.dice),
        size_(static_cast<int>(2 + dice_.below(dice_.one_in(8) ? 31 : 3))),
        has_timeouts_(dice_.one_in(2)),
        has_devices_(dice_.one_in(3)),
        network_(world_, size_, Network::Windows::none),
        finish_([this](const Transfer& transfer, Work&, const Failure* failure) {
          end(transfer, failure != nullptr ? failure->status() : TUTTI_OK);
        }) {
    world_.add_ranks(size_);
    for (int number = 0; number < size_; ++number) {
      ranks_.push_back({number});
      network_[number].on_ready = [this, number](int peer, bool is_replacement) {
        take_link(ranks_[number], peer, is_replacement);
      };
    }
  }

  uint64_t run() {
    write_program();
    if (size_ <= 4 && dice_.one_in(16)) {
      network_.use_shared_memory();
    } else if (dice_.one_in(2)) {
      network_.plan_fault(1 + dice_.below(1 + requests_.size() * 8), true);
    }
    for (const Rank& rank : ranks_) world_.wake(rank.number, world_.now);
    run_to_the_end();
    receive_the_rest();
    for (const Flow& flow : flows_) flow.verify(has_both_ends(flow));
    return calls_;
  }

 private:
  struct Peer {
    Peer(int rank, int peer, const MatchQueue::Finish& finish) : queue(rank, peer, finish) {}

    MatchQueue queue;
    bool is_active = false;
    bool is_lost = false;
  };

  struct Instruction {
    size_t place;  // In the order of the messages.
    bool waits;    // Otherwise it posts.
    Request* request;
  };

  struct Rank {
    int number;
    std::vector<Instruction> program;
    size_t next = 0;
    std::map<int, Peer> peers;
    double clock = 0;
    bool has_failed = false;
  };

  Contents random_contents(size_t bits) {
    constexpr std::array<std::string_view, 4> labels{"", "", "a", "another label"};
    const auto dtype = static_cast<tutti_dtype>(dice_.below(types.size()));
    const size_t edge = dice_.one_in(2) ? max_eager_bytes : chunk_bytes;
    const size_t bytes = bits > 16 && dice_.one_in(4) ? edge - 1 + dice_.below(3)
                         : bits > 16 ? dice_.below(size_t{1} << (14 + dice_.below(6)))
                                     : world_.spread(bits);
    return {bytes / types[dtype].size, dtype, labels[dice_.below(labels.size())]};
  }

  Request& add_request(Flow& flow, Transfer::Kind kind, const Contents& contents) {
    const bool sends = kind == Transfer::Kind::send;
    Request& request = (sends ? flow.sends : flow.receives).emplace_back();
    static_cast<Transfer&>(request) = {.kind = kind,
                                       .dtype = contents.dtype,
                                       .peer = sends ? flow.to : flow.from,
                                       .tag = flow.tag,
                                       .block = {nullptr, contents.count},
                                       .timeout = long_timeout,
                                       .label = contents.label};
    request.rank = sends ? flow.from : flow.to;
    requests_[&request] = &request;
    return request;
  }

  void write_program() {
    const size_t large_odds = dice_.one_in(3) ? 2 : 30;
    const auto any_contents = [&] { return random_contents(dice_.one_in(large_odds) ? 19 : 13); };
    for (size_t tries = 1 + dice_.below(3 * size_); tries > 0; --tries) {
      const int from = static_cast<int>(dice_.below(size_));
      const int to =
          dice_.one_in(12) ? from : static_cast<int>((from + 1 + dice_.below(size_ - 1)) % size_);
      const uint64_t tag = dice_.one_in(8) ? UINT64_MAX : dice_.below(3);
      if (std::ranges::none_of(flows_, [&](const Flow& its) {
            return its.from == from && its.to == to && its.tag == tag;
          })) {
        flows_.push_back({from, to, tag, any_contents()});
      }
    }

    const size_t messages = 1 + dice_.below(large_odds == 2 ? 40 : 160);
    const size_t lead =
        dice_.below(9);  // A post comes up to 2^lead messages early, a wait as late.
    std::map<const void*, size_t> last_posts;
    const auto add = [&](Flow& flow, Transfer::Kind kind, const Contents& contents, size_t place) {
      Request& request = add_request(flow, kind, contents);
      if (has_timeouts_ && dice_.one_in(4))
        request.timeout = static_cast<double>(1 + dice_.below(3));
      size_t& post = last_posts[kind == Transfer::Kind::send ? &flow.sends : &flow.receives];
      post = std::max(post, place - std::min(place, world_.spread(lead)));
      std::vector<Instruction>& program = ranks_[request.rank].program;
      program.push_back({post, false, &request});
      program.push_back({place + world_.spread(lead), true, &request});
    };
    // After a timeout a receive meets another send than its own, and should often match that too.
    for (size_t place = 0; place < messages; ++place) {
      Flow& flow = flows_[dice_.below(flows_.size())];
      const Contents sent = dice_.one_in(has_timeouts_ ? 8 : 2) ? any_contents() : flow.usual;
      const auto is_left_out = [&] { return has_timeouts_ && dice_.one_in(10); };
      if (!is_left_out()) add(flow, Transfer::Kind::send, sent, place);
      if (dice_.one_in(6)) add(flow, Transfer::Kind::probe, {}, place);
      if (is_left_out()) continue;
      add(flow, Transfer::Kind::receive, dice_.one_in(12) ? distorted(sent) : sent, place);
    }
    for (Rank& rank : ranks_) {
      std::ranges::stable_sort(rank.program, {}, [](const Instruction& instruction) {
        return std::pair(instruction.place, instruction.waits);
      });
    }
  }

  Contents distorted(Contents contents) {
    if (dice_.one_in(3)) {
      contents.label = "wrong";
    } else if (dice_.one_in(2)) {
      contents.dtype = contents.dtype == TUTTI_INT8 ? TUTTI_UINT8 : TUTTI_INT8;
    } else {
      contents.count = dice_.one_in(2) ? contents.count + 1 : contents.count / 2;
    }
    return contents;
  }

  [[nodiscard]] bool has_both_ends(const Flow& flow) const {
    return !ranks_[flow.from].has_failed && !ranks_[flow.to].has_failed;
  }

  void settle() {
    while (const std::optional<int> next = world_.next_turn()) {
      Rank& rank = ranks_[*next];
      guarded(rank, [&] { take_turn(rank); });
      if (const std::optional<int> victim = network_.take_victim()) fail(ranks_[*victim]);
    }
  }

  // Whenever nothing can move, the transfers of one rank time out.
  void run_to_the_end() {
    while (true) {
      settle();
      std::vector<int> waiting;
      std::string waits;
      for (const Rank& rank : ranks_) {
        for (const auto& [number, peer] : rank.peers) {
          if (peer.queue.idle()) continue;
          waiting.push_back(rank.number);
          waits += fmt::format("\n  rank {} is in {}", rank.number, describe(peer.queue.oldest()));
        }
      }
      if (waiting.empty()) return;
      const bool may_wait = has_timeouts_ || network_.has_had_fault() || is_receiving_the_rest_;
      if (!may_wait || std::ranges::any_of(flows_, &Flow::is_stuck)) {
        throw Violation("deadlock:" + waits);
      }
      Rank& rank = ranks_[dice_.pick(waiting)];
      guarded(rank, [&] {
        check_stall(rank, 0);
        if (const Transfer* moving = check_stall(rank, 2 * long_timeout)) {
          throw Violation(describe(*moving) + " could not time out alone");
        }
      });
    }
  }

  // Messages may be left over whose receives timed out, or were left out.
  void receive_the_rest() {
    is_receiving_the_rest_ = true;
    const auto post_now = [&](Request& request) {
      ranks_[request.rank].program.push_back({0, false, &request});
      world_.wake(request.rank, world_.now);
    };
    for (Flow& flow : flows_) post_now(add_request(flow, Transfer::Kind::probe, {}));
    for (bool has_found = true; std::exchange(has_found, false);) {
      settle();
      for (Flow& flow : flows_) {
        const Request& probe = flow.receives.back();
        if (!probe.status || !has_both_ends(flow)) continue;
        const Contents contents{probe.found().count, probe.found().dtype, flow.usual.label};
        if (probe.status == TUTTI_OK)
          post_now(add_request(flow, Transfer::Kind::receive, contents));
        post_now(add_request(flow, Transfer::Kind::probe, {}));
        has_found = true;
      }
    }
    run_to_the_end();
  }

  void guarded(Rank& rank, const auto& action) {
    if (rank.has_failed) return;
    try {
      action();
    } catch (const InjectedFailure&) {
      fail(rank);
    } catch (const std::runtime_error& error) {
      throw Violation(fmt::format("rank {} of {}: {}", rank.number, size_, error.what()));
    }
  }

  void take_turn(Rank& rank) {
    Network::Node& links = network_[rank.number];
    links.disarm();
    bool moved = links.collect();
    for (; rank.next < rank.program.size(); ++rank.next) {
      const Instruction& instruction = rank.program[rank.next];
      if (!instruction.waits) post(rank, *instruction.request);
      if (instruction.waits && instruction.request->is_pending()) break;
    }
    for (auto& [number, peer] : rank.peers) {
      if (!peer.is_active) continue;
      moved |= advance(rank, number, peer);
      const bool has_link = links[number] != nullptr && !links[number]->closed();
      peer.is_active = !peer.queue.idle() || (peer.queue.needs_progress() && has_link);
    }
    if (moved) {
      links.wake_real_peers();
      world_.wake(rank.number, world_.now);
    }
    // A slow peer may make moving data seem to stand still, which is no fault of the protocol's.
    if (has_timeouts_ && dice_.one_in(8)) check_stall(rank, 1);
  }

  Peer& activate(Rank& rank, int number) {
    Peer& peer = rank.peers.try_emplace(number, rank.number, number, finish_).first->second;
    peer.is_active = true;
    return peer;
  }

  void post(Rank& rank, Request& request) {
    ++calls_;
    request.begin(dice_.below(UINT64_MAX));
    // As in Transfers::may_stream, a message to the rank itself or with no data has no device end.
    if (has_devices_ && request.peer != rank.number && request.block.count > 0 &&
        !dice_.one_in(4)) {
      request.device_end =
          &device_ends_.try_emplace(&request, world_, queues_, rank.number, request).first->second;
    }
    if (request.peer != rank.number) network_[rank.number].request(request.peer);
    activate(rank, request.peer).queue.add(request, work_);
  }

  void take_link(Rank& rank, int number, bool is_replacement) {
    if (!is_replacement) return;
    Peer& peer = activate(rank, number);
    if (Link* old = network_[rank.number][number]) peer.queue.drain(*old);
    replace_link(rank, number, peer);
    world_.coverage.meet("link: made again");
  }

  void replace_link(Rank& rank, int number, Peer& peer) {
    network_[rank.number].replace(number);
    peer.queue.lose_link({TUTTI_PEER_LOST, "the link broke"});
  }

  bool advance(Rank& rank, int number, Peer& peer) {
    Link* link = network_[rank.number][number];
    if (link != nullptr && !peer.is_lost) {
      try {
        if (peer.queue.advance(*link)) return true;
        if (!link->closed() || peer.queue.idle()) return false;
      } catch (const MatchQueue::Withdrawn&) {
        world_.coverage.meet("cause: a withdrawal");
      }
      require(network_.has_had_fault(), "a link is called broken, though nothing has failed");
      // A peer's death may be known at once, or only when no new link comes.
      if (!ranks_[number].has_failed || dice_.one_in(2)) {
        replace_link(rank, number, peer);
        return true;
      }
    }
    if (!ranks_[number].has_failed) return false;
    peer.is_lost = true;
    network_[rank.number].replace(number);
    peer.queue.fail_all({TUTTI_PEER_LOST, "the peer is lost"});
    return true;
  }

  // Lets time pass. Returns a transfer that has stood still for too long and cannot fail alone.
  const Transfer* check_stall(Rank& rank, double seconds) {
    rank.clock += seconds;
    const Transfer* moving = nullptr;
    for (auto& [number, peer] : rank.peers) {
      if (peer.queue.idle()) continue;
      const Transfer* its = peer.queue.expire(
          rank.clock, [](const Transfer&) { return Failure(TUTTI_TIMEOUT, "too late"); });
      if (its != nullptr) moving = its;
      if (Link* link = network_[rank.number][number]) peer.queue.write(*link);
    }
    network_[rank.number].wake_real_peers();
    return moving;
  }

  void end(const Transfer& transfer, tutti_status status) {
    Request& request = *requests_.at(&transfer);
    if (request.device_end != nullptr) device_ends_.at(&request).finish(status == TUTTI_OK);
    request.end(status);
    world_.wake(request.rank, world_.now);
    const bool sends = request.kind == Transfer::Kind::send;
    if (status == TUTTI_TIMEOUT) {
      world_.coverage.meet(sends ? "send: times out" : "receive: times out");
    } else if (status == TUTTI_MISMATCH) {
      world_.coverage.meet("receive: does not match");
    } else if (status != TUTTI_OK) {
      require(network_.has_had_fault(), "a transfer failed, though no link had");
      world_.coverage.meet("cause: a lost peer");
    } else if (request.kind == Transfer::Kind::probe) {
      world_.coverage.meet("probe: finds a message");
    } else if (request.peer == request.rank) {
      world_.coverage.meet("send: to its own rank");
    } else if (sends) {
      const size_t bytes = request.block.count * types[request.dtype].size;
      world_.coverage.meet(bytes > chunk_bytes ? "send: several chunks" : "send: one chunk");
    }
  }

  void fail(Rank& rank) {
    rank.has_failed = true;
    network_[rank.number].close();
    for (auto& [number, peer] : rank.peers) peer.queue.fail_all(InjectedFailure());
    for (const Rank& other : ranks_) world_.wake(other.number, world_.now);
  }

  World world_;
  Dice& dice_;
  const int size_;
  const bool has_timeouts_;
  const bool has_devices_;
  bool is_receiving_the_rest_ = false;
  uint64_t calls_ = 0;
  std::deque<Flow> flows_;
  std::map<const Transfer*, Request*> requests_;
  std::deque<SimulatedEnd::Queue> queues_;
  std::map<const Transfer*, SimulatedEnd> device_ends_;
  Network network_;
  WorkPool pool_;
  Work work_{pool_};
  const MatchQueue::Finish finish_;
  std::deque<Rank> ranks_;
};

}  // namespace

uint64_t run_messages(uint64_t seed, Coverage& coverage) {
  return MessageJob(seed, coverage).run();
}

}  // namespace tutti::simulation
