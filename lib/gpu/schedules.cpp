#include "lib/gpu/schedules.hpp"

#include "lib/os/log.hpp"
#include "lib/reduce/reduce.hpp"

namespace tutti::device {
namespace {

using enum Collective;

// Up to this many bytes from all its peers, a rank reads everything itself and saves a meeting.
constexpr uint64_t one_shot_bytes = 256 << 10;

// A call that may lend ends with one more meeting, which costs more than a short copy.
bool may_lend(const Script& script, uint64_t bytes) {
  return bytes >= std::min<uint64_t>(512 << 10, script.circle().buffer_bytes() / 8);
}

// Each rank takes what it needs straight from each peer, a slot at a time.
void one_shot(Script& script, const Layout& layout) {
  const Operation& operation = layout.operation;
  const Call& call = layout.call;
  const int me = script.me();
  const uint64_t slot = script.slot_bytes();
  const bool scales = operation.factor.has_value();
  const bool common = layout.sends_all_the_same();
  const cuda::Audience audience = common ? cuda::all : cuda::one;
  const bool overwrites = call.collective == allreduce || call.collective == alltoall;

  std::array<int64_t, cuda::max_circle> meetings{};
  std::array<std::optional<Loan>, cuda::max_circle> loans;
  for (int peer = 0; peer < script.size(); ++peer) {
    const Extent sent = layout.sent(peer);
    const Extent received = layout.received(peer);
    const Extent span{0, call.pairwise() ? std::max(sent.size, received.size) : layout.longest()};
    const bool lends = may_lend(script, span.size);
    if (lends && common == (peer == me) && !scales && !(operation.in_place && overwrites)) {
      loans[peer] = script.lend(sent);
    }
    if (peer == me) continue;
    meetings[peer] = span.pieces(slot) + (lends ? 1 : 0);
    if (!call.pairwise()) continue;
    // Each pair meets as often as it needs to. If that is always an odd number of times, all ranks
    // end in the same half, and a slow peer's last read is not from the one that is written next.
    meetings[peer] |= 1;
    script.set_counts(peer, sent.size / layout.element_size, received.size / layout.element_size);
  }

  for (int64_t phase = 0;; ++phase) {
    uint8_t peers = 0;
    for (int distance = 1; distance < script.size(); ++distance) {
      const int peer = (me + distance) % script.size();
      if (phase < meetings[peer]) peers |= 1 << peer;
      if (!common) script.offer(layout.sent(peer).piece(phase, slot), peer, loans[peer], scales);
      if (reduces(call.collective)) continue;
      script.take(layout.received(peer).piece(phase - 1, slot), peer, audience);
    }
    if (common) script.offer(layout.sent(me).piece(phase, slot), me, loans[me], scales);
    if (reduces(call.collective)) {
      const Extent result = layout.received(me).piece(phase - 1, slot);
      script.add({.own = layout.sent(me).piece(phase - 1, slot).start,
                  .to = result.start,
                  .bytes = static_cast<uint32_t>(result.size),
                  .sources = script.everybody(),
                  .audience = audience,
                  .combines = true,
                  .scales = scales,
                  .divides = call.op == TUTTI_AVG});
    }
    if (peers == 0) break;
    script.meet(peers);
  }
  if (!reduces(call.collective)) script.copy(layout.received(me).start, layout.sent(me));
}

// The legs of one call.
class Journey {
 public:
  Journey(Script& script, const Layout& layout, Relay& via, uint64_t signature)
      : relay(via), script_(script), layout_(layout), signature_(signature) {}

  // A leg never times out, since the steward does that for the whole call.
  [[nodiscard]] Operation operation_for(const Relay::Leg& leg, uint64_t bytes) const {
    Operation operation{layout_.call, leg.in, leg.out};
    operation.call.count = bytes / layout_.element_size;
    operation.call.detail = signature_;
    operation.timeout = forever;
    operation.label = layout_.operation.label;
    return operation;
  }
  [[nodiscard]] uint64_t signature() const { return signature_; }

  void depart(const Relay::Leg& leg, WorkHandle work) {
    relay.add(std::move(work));
    script_.report(script_.circle().seat().staged, leg.number);
  }
  void depart(const Relay::Leg& leg, Communicator& part, const Operation& operation) {
    WorkHandle work = part.new_work();
    work->add(operation);
    depart(leg, std::move(work));
  }
  void arrive(const Relay::Leg& leg) {
    script_.wait(script_.circle().seat().delivered, leg.number);
  }

  Relay& relay;

 private:
  Script& script_;
  const Layout& layout_;
  uint64_t signature_;
};

// Each rank reduces one share of a chunk, or gets it from the root, and then all take all shares.
// One phase does those steps for successive chunks. With a journey, a share is reduced with the
// same share of the other hosts in between.
void two_shot(Script& script, const Layout& layout, Journey* journey) {
  const Call& call = layout.call;
  const int me = script.me();
  const int size = script.size();
  const Extent in = layout.input(0);
  const Extent out = layout.output(0);
  const Extent whole{0, layout.longest()};
  const uint64_t slice =
      std::min({whole.pieces(size * cuda::pack_bytes) * uint64_t{cuda::pack_bytes},
                script.slot_bytes(), journey ? journey->relay.buffer_bytes() : UINT64_MAX});
  const int64_t chunks = whole.pieces(size * slice);
  const auto share = [&](Extent buffer, int64_t chunk, int rank) {
    return buffer.piece(chunk * size + rank, slice);
  };
  const bool scales = layout.operation.factor.has_value();
  const bool combines = call.collective != broadcast;
  const bool lends = may_lend(script, whole.size);
  const std::optional<Loan> in_loan = lends && !scales ? script.lend(in) : std::nullopt;
  const std::optional<Loan> out_loan = lends ? script.lend(out) : std::nullopt;

  // The move ends in this rank's output, where the peers take it or else from its slot.
  const auto publish = [&](cuda::Move move, int64_t chunk) {
    move.to = share(out, chunk, me).start;
    move.bytes = share(whole, chunk, me).size;
    move.divides = call.op == TUTTI_AVG;
    if (out_loan) script.point_to(move.to, me, *out_loan);
    if (!out_loan) move.slot = static_cast<int8_t>(me);
    script.add(move);
  };

  const int lag = journey ? 1 : 0;
  Relay::Leg travelling;
  for (int64_t phase = 0; phase < chunks + lag + 2; ++phase) {
    if (phase > 0) script.meet(script.everybody());
    for (int distance = 1; distance < size; ++distance) {
      const int peer = (me + distance) % size;
      script.offer(share(in, phase, peer), peer, in_loan, scales);
      if (!combines && me == call.root) {
        script.copy(share(out, phase - 2, peer).start, share(in, phase - 2, peer));
      } else {
        script.take(share(out, phase - 2 - lag, peer), peer, cuda::all);
      }
    }
    cuda::Move move{.own = share(in, phase - 1, me).start,
                    .sources = combines ? script.everybody() : static_cast<uint8_t>(1 << call.root),
                    .combines = combines,
                    .scales = scales};
    if (!journey) {
      publish(move, phase - 1);
      continue;
    }
    const Relay::Leg previous = std::exchange(travelling, {});
    if (phase >= 1 && phase <= chunks) {
      travelling = journey->relay.next_leg();
      move.to = address_of(travelling.in);
      move.bytes = share(whole, phase - 1, me).size;
      script.add(move);
      Operation across = journey->operation_for(travelling, move.bytes);
      across.call.collective = allreduce;
      across.call.root = 0;
      if (call.op == TUTTI_AVG) across.call.op = TUTTI_SUM;
      journey->depart(travelling, journey->relay.rail(), across);
    }
    if (previous.number == 0) continue;
    journey->arrive(previous);
    publish({.own = address_of(previous.out),
             .sources = static_cast<uint8_t>(1 << me),
             .combines = call.op == TUTTI_AVG},
            phase - 2);
  }
  if (lends) script.meet(script.everybody());
}

// The host's own collective does all the work, on a slice of every block at a time. Where only the
// ends know a block's size, so that ranks would not agree on the number of legs, they send instead.
class ThroughHost {
 public:
  ThroughHost(Script& script, const Layout& layout, Journey& journey)
      : script_(script),
        layout_(layout),
        journey_(journey),
        whole_(journey.relay.whole()),
        slice_(journey.relay.buffer_bytes() / layout.blocks() / cuda::pack_bytes *
               cuda::pack_bytes) {}

  void run() {
    const int64_t slices = Extent{0, layout_.longest()}.pieces(slice_);
    Relay::Leg travelling;
    for (int64_t index = 0; index <= slices; ++index) {
      const Relay::Leg previous = std::exchange(travelling, journey_.relay.next_leg());
      if (index < slices)
        layout_.call.pairwise() ? send(travelling, index) : post(travelling, index);
      if (index == 0) continue;
      journey_.arrive(previous);
      for (int block = 0; block < layout_.blocks(); ++block) {
        const bool pairwise = layout_.call.pairwise();
        const Extent piece =
            (pairwise ? layout_.received(block) : layout_.output(block)).piece(index - 1, slice_);
        const std::byte* from = place(previous.out, layout_.many_out(), block, index - 1);
        script_.copy(piece.start, {address_of(from), piece.size});
      }
    }
  }

 private:
  [[nodiscard]] uint64_t size_of(int block, int64_t index) const {
    return Extent{0, layout_.size_of(block)}.piece(index, slice_).size;
  }
  // An even form has its blocks side by side.
  std::byte* place(std::byte* buffer, bool many, int block, int64_t index) const {
    if (layout_.call.uneven) return buffer + block * slice_;
    return buffer + (many ? block * size_of(block, index) : 0);
  }

  void post(const Relay::Leg& leg, int64_t index) {
    std::vector<Block> ins;
    std::vector<Block> outs;
    uint64_t total = 0;
    for (int block = 0; block < layout_.blocks(); ++block) {
      std::byte* in = place(leg.in, layout_.many_in(), block, index);
      script_.copy(address_of(in), layout_.input(block).piece(index, slice_));
      if (!layout_.call.uneven) continue;
      const size_t count = size_of(block, index) / layout_.element_size;
      ins.push_back({in, count});
      outs.push_back({place(leg.out, true, block, index), count});
      total += size_of(block, index);
    }
    Operation operation = journey_.operation_for(leg, ins.empty() ? size_of(0, index) : total);
    if (layout_.call.uneven) operation.in = operation.out = nullptr;
    operation.ins = ins;
    operation.outs = outs;
    operation.factor = layout_.operation.factor;
    journey_.depart(leg, whole_, operation);
  }

  // The first slice goes even if it is empty, so that the two ends compare their counts.
  void send(const Relay::Leg& leg, int64_t index) {
    const Call& call = layout_.call;
    WorkHandle work = whole_.new_work();
    const auto add = [&](Transfer::Kind kind, int peer, std::byte* buffer, Extent block) {
      const uint64_t bytes = block.piece(index, slice_).size;
      if (bytes == 0 && index > 0) return;
      const std::string label =
          fmt::format("{} elements in all", block.size / layout_.element_size);
      work->add({.kind = kind,
                 .dtype = tutti_dtype(call.dtype),
                 .peer = peer,
                 .tag = journey_.signature(),
                 .block = {place(buffer, true, peer, index), bytes / layout_.element_size},
                 .timeout = forever,
                 .label = label});
    };
    for (int peer = 0; peer < whole_.size(); ++peer) {
      if (call.collective != alltoall && peer != call.root && whole_.rank() != call.root) continue;
      const Extent sent = layout_.sent(peer);
      script_.copy(address_of(place(leg.in, true, peer, index)), sent.piece(index, slice_));
      add(Transfer::Kind::send, peer, leg.in, sent);
      add(Transfer::Kind::receive, peer, leg.out, layout_.received(peer));
    }
    journey_.depart(leg, std::move(work));
  }

  Script& script_;
  const Layout& layout_;
  Journey& journey_;
  Communicator& whole_;
  const uint64_t slice_;
};

// A sum of the hosts' sums has another order than `reproducible` promises. A host's sum also leaves
// its circle in the caller's type, so the reductions whose partials are wider go another way.
bool may_reduce_in_circles(const Layout& layout, const Settings& settings) {
  const Call& call = layout.call;
  return (call.collective == allreduce || call.collective == reduce) && !settings.reproducible &&
         partial_ratio(tutti_dtype(call.dtype), tutti_op(call.op), settings.wide_partials()) == 1;
}

}  // namespace

void schedule(Script& script, const Layout& layout, const Settings& settings, Relay* relay,
              uint64_t signature) {
  const Collective kind = layout.call.collective;
  if (relay != nullptr) {
    Journey journey(script, layout, *relay, signature);
    const bool in_circles = script.size() > 1 && may_reduce_in_circles(layout, settings);
    return in_circles ? two_shot(script, layout, &journey)
                      : ThroughHost(script, layout, journey).run();
  }
  if (script.size() == 1) {
    return script.copy(layout.received(0).start, layout.sent(0),
                       layout.operation.factor.has_value());
  }
  const bool has_shares = kind == allreduce || (layout.blocks() == 1 && script.size() > 2);
  const bool is_large = layout.longest() * (script.size() - 1) > one_shot_bytes;
  const bool in_two = has_shares && kind != barrier && settings.algorithm != "one_shot" &&
                      (is_large || settings.algorithm == "two_shot");
  in_two ? two_shot(script, layout, nullptr) : one_shot(script, layout);
}

}  // namespace tutti::device
