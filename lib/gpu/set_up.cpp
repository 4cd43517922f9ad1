#include "lib/gpu/set_up.hpp"

#include "lib/engine/signature.hpp"
#include "lib/gpu/proxy.hpp"

namespace tutti::device {

SetUp::SetUp(RankParts parts, PeerLinks& links, HostExecutor& host, const std::vector<int>& ranks)
    : parts_(parts),
      links_(links),
      host_(host),
      findings_{
          .own_rank = parts.context.rank,
          .ranks = ranks,
          .hosts = parts.context.cluster_of(ranks),
          .cards = std::vector<GpuCard>(parts.context.size),
          .places = parts.memory.places,
          .host_places = parts.memory.host_places,
          .pools = std::vector<Address>(parts.context.size),
          .proxy_queues = parts.memory.proxy_queues,
          .direct_queues = parts.memory.direct_queues ? parts.memory.direct_queues->start : 0},
      row_bytes_((parts.context.size + 7) / 8),
      row_(row_bytes_),
      rows_(row_bytes_ * parts.context.size) {
  findings_.pools[findings_.own_rank] = parts.memory.card.pool;
  findings_.reaches = [this](int from, int to) {
    return (rows_[from * row_bytes_ + to / 8] >> to % 8 & 1) != 0;
  };
}

void SetUp::gather(Phase phase, const void* in, void* out, size_t bytes) {
  phase_ = phase;
  moved_ = true;
  allgather_ = {.call = {.collective = Collective::allgather, .count = bytes},
                .in = static_cast<std::byte*>(const_cast<void*>(in)),
                .out = static_cast<std::byte*>(out)};
  host_.start(allgather_, salted(0, uint64_t(phase)), {});
}

bool SetUp::advance() {
  moved_ = false;
  if (phase_ == Phase::stopping) {
    parts_.control.cancel_order();
    if (!parts_.control.is_order_done()) return false;
    gather(Phase::cards, &parts_.memory.card, findings_.cards.data(), sizeof(GpuCard));
  }
  while (true) {
    if (phase_ == Phase::reaching) {
      if (!reach()) return false;
      gather(Phase::results, row_.data(), rows_.data(), row_bytes_);
    }
    const bool is_done = host_.advance(nullptr);
    moved_ |= is_done || host_.moved();
    if (!is_done || phase_ == Phase::results) return is_done;
    begin_reaching();
  }
}

bool SetUp::is_mapped(int peer) const {
  return peer != findings_.own_rank && parts_.memory.is_near(peer) &&
         findings_.cards[peer].may_map != 0;
}

// A NIC reads one such message at a time, which would leave a long path empty.
bool SetUp::is_direct(int peer) const {
  return peer != findings_.own_rank && !is_mapped(peer) &&
         parts_.context.roster().delay_to(peer) == 0 && parts_.memory.card.has_gpudirect != 0 &&
         findings_.cards[peer].has_gpudirect != 0;
}

void SetUp::begin_reaching() {
  constexpr double most_seconds = 10;
  phase_ = Phase::reaching;
  patience_.emplace(std::min(parts_.context.settings.silence / 2, most_seconds));
  takes_turns_ = findings_.takes_turns();
  const int size = parts_.context.size;
  for (const int peer : findings_.ranks) {
    const GpuCard& card = findings_.cards[peer];
    // The sizes decide where this rank's kernels write.
    if (card.buffer_bytes > max_cuda_buffer || card.proxy_bytes < proxy_bytes_for(0, size, true))
      throw Malformed();
    // A replacement has another first roster, and all ranks must work out the same slots.
    if (card.host_places == 0 || card.host_places > uint64_t(size)) throw Malformed();
    findings_.host_places[peer] = int(card.host_places);
    if (is_mapped(peer)) parts_.mapper.request(card, peer);
    if (needs_link(peer)) links_.request(proxy_link(peer));
  }
  if (!parts_.control.has_used_links()) return;
  const RankMemory& memory = parts_.memory;
  const PoolLayout layout = memory.layout_of(memory.card, memory.rank);
  parts_.control.give({.kind = cuda::Order::Kind::clear,
                       .memory = memory.card.pool + layout.counts(0),
                       .bytes = layout.scratch - layout.counts(0)});
}

// The driver may be unable to map while a kernel waits for this very set-up, so that has a
// deadline.
bool SetUp::reach() {
  moved_ |= links_.collect();
  awaited_link_ = {};
  for (const int peer : findings_.ranks) {
    if (is_mapped(peer) && !parts_.mapper.find(findings_.cards[peer]) && !patience_->expired())
      return false;
    if (needs_link(peer) && links_[proxy_link(peer)] == nullptr) awaited_link_ = proxy_link(peer);
  }
  if (awaited_link_.peer >= 0 || !parts_.control.is_order_done()) return false;

  for (const int peer : findings_.ranks) {
    if (is_mapped(peer)) {
      const std::optional<Address> pool = parts_.mapper.find(findings_.cards[peer]);
      if (!pool)
        parts_.mapper.warn(peer, "the driver waits for a kernel that is waiting for the mapping");
      findings_.pools[peer] = pool.value_or(0);
    }
    const bool is_attached =
        is_direct(peer) && links_[proxy_link(peer)]->attach(*parts_.memory.direct_queues);
    if (is_direct(peer) && !is_attached) {
      warn_once(parts_.context.settings.verbosity,
                "GPUDirect is not used on a link whose transport or NIC cannot reach GPU memory");
    }
    if (is_attached || findings_.pools[peer] != 0) row_[peer / 8] |= 1 << peer % 8;
  }
  return true;
}

}  // namespace tutti::device
