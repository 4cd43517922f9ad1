// Each end of a link owns a ring of cells, which only that end writes. A cell holds a small message
// itself, or says where a larger one lies: staged in the sender's arena or in a shuttle, or lent
// from the sender's heap or private memory. The ShmPeer does all that is outside the rings.
#include "transports/shm/shm.hpp"

#include <sched.h>

#include <array>
#include <atomic>
#include <cstring>
#include <map>

#include "lib/os/heap.hpp"
#include "lib/os/lazy_memory.hpp"
#include "transports/shm/arena.hpp"
#include "transports/shm/peer.hpp"
#include "transports/shm/shuttles.hpp"

namespace tutti {
namespace {

constexpr uint32_t ring_cells = 64;
constexpr size_t inline_bytes = 112;

constexpr int spin_looks = 100;
// Beyond this, the CPU's own prefetching has taken over.
constexpr size_t prefetched_bytes = 4 << 10;

// Tells the CPU that this thread is spinning.
void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("isb");
#endif
}

enum class Where : uint8_t { cell, arena, shuttle, heap, private_memory };

// The flag, the signature and the start of the payload share a cache line, so a small message is
// one transfer between cores.
struct alignas(128) Cell {
  std::atomic<uint32_t> number;  // Written last, with release: the peer may then read the rest.
  uint32_t extent;               // The size, and in the low byte the Where.
  uint64_t signature;
  union {
    std::array<std::byte, inline_bytes> bytes;
    uint64_t offset;  // Or an address, in private memory.
  };
};

// What a sleeper wants to be woken for. The higher bits count its sleeps, so it is rung once in
// each.
constexpr uint32_t wants_message = 1, wants_release = 2, one_sleep = 4;

struct End {
  std::array<Cell, ring_cells> cells;
  // The number of the peer's last message that this end has finished reading. The peer looks only
  // when it runs short, which returns credits in batches.
  alignas(128) std::atomic<uint32_t> released;
  std::atomic<bool> reading;  // A thread is inside memory that its peer has lent.
  // These seldom change, so the peer reads them from its own cache.
  alignas(128) std::atomic<uint32_t> sleep;
  std::atomic<bool> withdrawn;
  std::atomic<bool> reads_private_memory;
  // The number of the peer's last message that this end could not copy from private memory, and
  // that of this end's last such message, which it has then put in `spill`. Both start at -1.
  std::atomic<int64_t> refused;
  std::atomic<int64_t> spilled;
  // The only part that the peer writes too. Its pages cost nothing until they are used.
  alignas(4096) Shuttles::Memory shuttles;
  std::array<std::byte, max_message_bytes> spill;
};

// Copies with no call and in as few stores as possible, since the peer is polling the same cache
// line.
void copy_few(std::byte* to, std::span<const std::byte> bytes) {
  const std::byte* from = bytes.data();
  const size_t size = bytes.size();
  const auto in_units = [&]<size_t Unit>() {
    for (size_t at = 0; at + Unit < size; at += Unit) std::memcpy(to + at, from + at, Unit);
    std::memcpy(to + size - Unit, from + size - Unit, Unit);
  };
  if (size >= 16) return in_units.template operator()<16>();
  if (size >= 4) return in_units.template operator()<4>();
  if (size > 0) in_units.template operator()<1>();
}

void prefetch_to_write(const std::byte* data, size_t size) {
  for (size_t at = 0; at < std::min(size, prefetched_bytes); at += 64)
    __builtin_prefetch(data + at, 1);
}

class ShmLink final : public Arena::User {
 public:
  ShmLink(const LinkRequest& request, std::unique_ptr<ShmPeer> peer, std::byte* ring,
          std::shared_ptr<Arena> arena, const ShmOptions& options)
      : User(request),
        peer_(std::move(peer)),
        same_process_(peer_->is_thread),
        single_copy_(options.single_copy),
        mine_(new (ring) End),
        arena_(std::move(arena)),
        sent_(options.first_number),
        acknowledged_(sent_),
        received_(sent_) {
    ++arena_->links;
    set_window(arena_.get());
    mine_->released = received_;
    mine_->refused = mine_->spilled = -1;
    for (Cell& cell : mine_->cells) cell.number = sent_;
  }

  ~ShmLink() override {
    if (stages_) arena_->remove(*this);
    if (!busy()) return;
    // Two threads each write their flag and then read the other's, all sequentially consistent, so
    // either the reader sees the withdrawal or this sees the reader.
    mine_->withdrawn = true;
    while (theirs_->reading) sched_yield();
  }

  bool join(std::string_view /*peer_address*/) override {
    if (!peer_->handshake()) return false;
    theirs_ = reinterpret_cast<const End*>(peer_->ring);
    shuttles_.attach(mine_->shuttles, reinterpret_cast<End*>(peer_->ring)->shuttles);
    if (!same_process_ && single_copy_ != SingleCopy::never) landing_.emplace(max_message_bytes);
    mine_->reads_private_memory = landing_.has_value();
    return true;
  }

  bool has_room(size_t size) override {
    if (ring_is_full()) {
      refresh();
      if (ring_is_full()) return no_room(*this);
    }
    return size <= inline_bytes || arena_->has_room(size) || no_room(arena_->blocked_by());
  }

  std::byte* reserve(size_t size) override {
    return size <= inline_bytes ? next_cell().bytes.data() : arena_->take(size);
  }

  const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                        Lending lending) override {
    if (bytes.size() > inline_bytes) return send_by_reference(signature, bytes, lending);
    Cell& cell = next_cell();
    if (bytes.data() != cell.bytes.data()) copy_few(cell.bytes.data(), bytes);
    publish(cell, Where::cell, bytes.size(), signature);
    return bytes.data();
  }

  void flush() override {
    refresh();
    if (busy() && theirs_->refused != mine_->spilled)
      spill(static_cast<uint32_t>(theirs_->refused));
  }
  bool delivered() override { return true; }

  const Message* peek() override {
    if (has_message_) return &message_;
    const Cell& cell = theirs_->cells[received_ % ring_cells];
    if (cell.number.load(std::memory_order_acquire) != received_ + 1) return nullptr;
    const uint32_t extent = cell.extent;
    message_ = {cell.signature, extent >> 8, cell.bytes.data()};
    incoming_ = static_cast<Where>(extent & 0xff);
    if (incoming_ != Where::cell || message_.size > inline_bytes) locate(cell.offset);
    has_message_ = true;
    return &message_;
  }

  const Message* spin_peek() override {
    const Cell& cell = theirs_->cells[received_ % ring_cells];
    const uint32_t wanted = received_ + 1;
    for (int looks = spin_looks; cell.number.load(std::memory_order_relaxed) != wanted;) {
      if (--looks == 0) return nullptr;
      relax();
    }
    return peek();
  }

  const std::byte* fetch(std::byte* target) override {
    if (same_process_) mine_->reading = true;
    if (theirs_->withdrawn) {
      stop_reading();
    } else if (same_process_) {
      message_.data = borrowed_;
    } else if (landing_) {
      return message_.data = copy_from_peer(target != nullptr ? target : landing_->data());
    }
    if (message_.data == nullptr) set_closed();
    return message_.data;
  }

  bool release() override {
    has_message_ = false;
    if (incoming_ == Where::shuttle) shuttles_.keep(incoming_shuttle_);
    const bool intact = incoming_ < Where::heap || finish_borrowing();
    // Release: the peer may overwrite the message once it sees this.
    mine_->released.store(++received_, std::memory_order_release);
    wake(wants_release);
    return intact;
  }

  void stop_reading() override { mine_->reading.store(false, std::memory_order_release); }

  void arm(bool receiving, std::vector<pollfd>& entries) override {
    refresh();
    sleeps_ += one_sleep;
    mine_->sleep =
        sleeps_ | (receiving ? wants_message : 0) | (acknowledged_ != sent_ ? wants_release : 0);
    peer_->arm(entries);
  }

  void disarm(bool fired) override {
    mine_->sleep.store(0, std::memory_order_relaxed);
    if (!peer_->disarm(fired)) set_closed();
  }

  Arena::ChunkSet unread_chunks() override {
    if (closed()) return 0;
    if (acknowledged_ != sent_) refresh();
    const uint32_t unread = std::min(sent_ - acknowledged_, ring_cells);
    Arena::ChunkSet chunks = 0;
    for (uint32_t age = 1; age <= unread; ++age) {
      const Staged& staged = staged_[(sent_ - age) % ring_cells];
      if (staged.index == sent_ - age) chunks |= staged.chunk;
    }
    return chunks;
  }

 private:
  struct Location {
    Where where;
    uint64_t offset;
  };

  struct Staged {
    uint32_t index;  // The message's number, which tells it from later ones in the same cell.
    Arena::ChunkSet chunk;
  };

  bool no_room(const Link& blocker) {
    set_blocked_by(blocker);
    return false;
  }

  Cell& next_cell() {
    invariant(!ring_is_full(), "a shared-memory link has room for a message that is sent");
    return mine_->cells[sent_ % ring_cells];
  }
  [[nodiscard]] bool ring_is_full() const { return sent_ - acknowledged_ >= ring_cells; }

  [[gnu::noinline]] const std::byte* send_by_reference(uint64_t signature,
                                                       std::span<const std::byte> bytes,
                                                       Lending lending) {
    invariant(bytes.size() <= max_message_bytes, "a message is within the largest size");
    Cell& cell = next_cell();
    const std::byte* data = bytes.data();
    const bool is_staged = arena_->is_latest(data);
    std::optional<Location> location =
        lending != Lending::copy && !is_staged ? lend(bytes, lending) : std::nullopt;
    // With other links, the same bytes may have further readers, and the arena serves them all.
    if (!location && !is_staged && arena_->links == 1 && shuttles_.has_one()) {
      location = {Where::shuttle, shuttles_.take()};
      std::memcpy(shuttles_.data(location->offset), data, bytes.size());
    } else if (!location) {
      if (!is_staged)
        data = static_cast<std::byte*>(std::memcpy(arena_->take(bytes.size()), data, bytes.size()));
      location = refer_to_arena();
    }
    // The peer is polling the cell, so it is written in one burst, after the bytes have been
    // staged.
    cell.offset = location->offset;
    publish(cell, location->where, bytes.size(), signature);
    return data;
  }

  void publish(Cell& cell, Where where, size_t size, uint64_t signature) {
    cell.extent = static_cast<uint32_t>(size << 8) | static_cast<uint8_t>(where);
    cell.signature = signature;
    cell.number.store(++sent_, std::memory_order_release);
    wake(wants_message);
  }

  void refresh() {
    // Acquire: the peer's reads of the released messages come before they are overwritten.
    acknowledged_ = theirs_->released.load(std::memory_order_acquire);
    if (static_cast<int32_t>(acknowledged_ - last_lent_) >= 0) set_busy(false);
  }

  Location refer_to_arena() {
    if (!stages_) arena_->add(*this);
    stages_ = true;
    staged_[sent_ % ring_cells] = {sent_, 1U << (arena_->latest_offset() / Arena::chunk_bytes)};
    return {Where::arena, arena_->latest_offset()};
  }

  // Nothing if the peer cannot reach the bytes.
  std::optional<Location> lend(std::span<const std::byte> bytes, Lending lending) {
    const auto offset = same_process_ ? std::nullopt : per_process<Heap>().offset_of(bytes);
    const bool is_wanted =
        single_copy_ == SingleCopy::always ||
        (single_copy_ == SingleCopy::on_request && lending == Lending::single_copy);
    if (!offset && !same_process_ && !(is_wanted && theirs_->reads_private_memory))
      return std::nullopt;
    last_lent_ = sent_ + 1;
    set_busy(true);
    return offset ? Location{Where::heap, *offset}
                  : Location{Where::private_memory, reinterpret_cast<uintptr_t>(bytes.data())};
  }

  // The kernel refuses some memory, such as a device's, and any once the peer has changed its user.
  // The sender then stages that message after all, and lends no more private memory.
  const std::byte* copy_from_peer(std::byte* target) {
    const uint32_t number = received_ + 1;
    if (!is_refused_ && peer_->copy({target, message_.size}, borrowed_)) return target;
    if (!std::exchange(is_refused_, true)) {
      mine_->reads_private_memory = false;
      mine_->refused = number;
      wake(wants_release);
    }
    return theirs_->spilled == number ? theirs_->spill.data() : nullptr;
  }

  void spill(uint32_t number) {
    const Cell& cell = mine_->cells[(number - 1) % ring_cells];
    const size_t size = cell.extent >> 8;
    const bool is_lent =
        cell.number == number && static_cast<Where>(cell.extent & 0xff) == Where::private_memory;
    if (!is_lent || size > max_message_bytes) throw malformed();
    std::memcpy(mine_->spill.data(), reinterpret_cast<const void*>(cell.offset), size);
    mine_->spilled = number;
    wake(wants_message);
  }

  static Failure malformed() {
    return {TUTTI_SYSTEM_ERROR, "a peer sent a malformed message through shared memory"};
  }

  [[gnu::noinline]] void locate(uint64_t offset) {
    const size_t size = message_.size;
    const size_t shuttle = Shuttles::named_by_peer(offset);
    const bool bounded = size <= max_message_bytes;
    if (incoming_ == Where::arena && bounded && offset <= Arena::bytes - size) {
      message_.data = peer_->arena + offset;
    } else if (incoming_ == Where::shuttle && bounded && shuttles_.is_away(shuttle)) {
      incoming_shuttle_ = shuttle;
      message_.data = shuttles_.data(incoming_shuttle_);
      prefetch_to_write(message_.data, size);
    } else if (incoming_ == Where::heap && bounded && offset < SIZE_MAX / 4 && peer_->heap) {
      Mapping& heap = *peer_->heap;
      if (offset + size > heap.size()) heap.grow(std::bit_ceil(offset + size));
      message_.data = heap.data() + offset;
    } else if (incoming_ == Where::private_memory && bounded) {
      borrowed_ = reinterpret_cast<const std::byte*>(offset);
      message_.data = nullptr;
      is_refused_ = false;
    } else {
      throw malformed();
    }
  }

  // A thread waits for its reader before it withdraws. A process cannot, since the reader may be
  // stopped, so the reader looks again after reading. The fence orders its reads before that look.
  bool finish_borrowing() {
    if (same_process_) {
      stop_reading();
      return true;
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    return !theirs_->withdrawn;
  }

  // No fence orders the store before this load, since it would stall every message. The store
  // is visible within nanoseconds, whereas a sleeper makes a system call between raising its flag
  // and its last look; and its sleep is bounded, so a missed ring could only delay it.
  void wake(uint32_t reason) {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    const uint32_t sleep = theirs_->sleep.load(std::memory_order_relaxed);
    if ((sleep & reason) != 0 && sleep != last_rung_) [[unlikely]] {
      wake_peer(sleep);
    }
  }

  [[gnu::noinline]] void wake_peer(uint32_t sleep) {
    last_rung_ = sleep;
    peer_->wake();
  }

  const std::unique_ptr<ShmPeer> peer_;
  const bool same_process_;
  const SingleCopy single_copy_;
  End* const mine_;
  const End* theirs_ = nullptr;
  std::shared_ptr<Arena> arena_;

  // These count messages, and wrap.
  uint32_t sent_;
  uint32_t acknowledged_;
  uint32_t received_;
  uint32_t last_lent_ = 0;

  Message message_{};
  Where incoming_ = Where::cell;
  bool has_message_ = false;
  bool stages_ = false;
  uint32_t sleeps_ = 0;
  uint32_t last_rung_ = 0;
  const std::byte* borrowed_ = nullptr;
  bool is_refused_ = false;  // The kernel would not copy the current message.
  Shuttles shuttles_;
  size_t incoming_shuttle_ = 0;
  std::array<Staged, ring_cells> staged_{};
  std::optional<LazyMemory> landing_;  // For what is copied from private memory with no target.
};

class ShmTransport final : public Transport {
 public:
  explicit ShmTransport(const ShmOptions& options) : options_(options) {}

  std::unique_ptr<TransportLink> connect(const LinkRequest& request) override {
    const InProcess* const thread = request.in_process;
    StagingArea own;
    StagingArea& area = request.window == 0 ? own : shared_[request.channel];
    if (!area.arena || area.window != request.window) {
      const bool needs_file =
          thread == nullptr || (request.window != 0 && !thread->is_window_in_process());
      const SharedRegion region = SharedRegion::create("tutti-arena", Arena::bytes, needs_file);
      area = {request.window, region, std::make_shared<Arena>(region.data)};
    }
    const EndRegions regions{SharedRegion::create("tutti-link", sizeof(End), thread == nullptr),
                             area.region};
    auto peer = thread != nullptr ? ShmPeer::thread(thread->stream, regions, thread->doorbell)
                                  : ShmPeer::process(request.sockets.front(), regions);
    return std::make_unique<ShmLink>(request, std::move(peer), regions.ring.data.get(), area.arena,
                                     options_);
  }

 private:
  struct StagingArea {
    uint32_t window = 0;
    SharedRegion region;
    std::shared_ptr<Arena> arena;
  };

  ShmOptions options_;
  std::map<int, StagingArea> shared_;  // By channel, for the latest window.
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(const ShmOptions& options) {
  if (per_process<Heap>().file()) return std::make_unique<ShmTransport>(options);
  throw Failure(TUTTI_UNSUPPORTED, "this process may not call memfd_create");
}

}  // namespace tutti
