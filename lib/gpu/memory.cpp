#include "lib/gpu/memory.hpp"

#include <unistd.h>

#include "lib/modules/loader.hpp"

namespace tutti::device {
namespace {

// A pool that other processes may have mapped. Each of them holds a connection until it has closed
// its mapping, or has ended.
struct ExportedPool {
  [[nodiscard]] bool is_unused() const {
    return std::ranges::all_of(importers, [](const Descriptor& connection) {
      pollfd entry{connection.get(), POLLRDHUP, 0};
      return poll(&entry, 1, 0) == 1;
    });
  }

  cuda::Gpu* gpu;
  Address start;
  std::vector<Descriptor> importers;
};

struct ProcessState {
  const uint64_t nonce = random_number();  // Process ids repeat between containers.
  std::mutex mutex;
  std::map<uint64_t, std::weak_ptr<Siblings>> siblings;  // By the communicator's id.
  std::vector<Siblings*> unused;
  std::list<ExportedPool> exported;
  std::map<const cuda::Gpu*, int> reserved_blocks;
};

tutti::Address importers_address(const GpuCard& card) {
  return {tutti::Address::Family::local, fmt::format("tutti-pool-{:016x}", card.nonce)};
}

}  // namespace

class Siblings {
 public:
  explicit Siblings(int ranks) : count(ranks) {}
  Siblings(const Siblings&) = delete;
  ~Siblings() {
    members.clear();
    for (const auto& [gpu, start] : pinned_) gpu->free_pinned(start);
    auto& process = per_process<ProcessState>();
    const std::lock_guard lock(process.mutex);
    for (const auto& [gpu, blocks] : blocks_) process.reserved_blocks[gpu] -= blocks;
  }

  static std::shared_ptr<Siblings> of(const Context& context) {
    const Roster& roster = context.roster();
    int count = 0;
    for (int rank = 0; rank < roster.size(); ++rank) {
      count += rank == context.rank || context.service.serves(roster.card(rank)) ? 1 : 0;
    }
    auto& process = per_process<ProcessState>();
    const std::lock_guard lock(process.mutex);
    std::erase_if(process.siblings, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<Siblings> found = process.siblings[roster.id].lock();
    if (found) return found;
    found = {new Siblings(count), drop};
    process.siblings[roster.id] = found;
    return found;
  }

  // The next three need `mutex`.

  std::byte* pin(cuda::Gpu& gpu, size_t bytes) {
    return static_cast<std::byte*>(pinned_.emplace_back(&gpu, gpu.allocate_pinned(bytes)).second);
  }

  // For the newest member. It is as much again for each that has yet to come.
  std::byte* claim_pinned(cuda::Gpu& gpu, size_t bytes) {
    const size_t all = bytes * std::max(1, count + 1 - int(members.size()));
    if (unclaimed_.size() < bytes) unclaimed_ = {pin(gpu, all), all};
    return std::exchange(unclaimed_, unclaimed_.subspan(bytes)).data();
  }

  // Each communicator leaves a quarter of what it finds for later ones.
  int reserve_blocks(const cuda::Gpu& gpu) {
    const int channels = cuda::max_channels / (count == 1 ? 2 : 1);
    const auto [entry, is_new] = blocks_.try_emplace(&gpu);
    if (!is_new) return entry->second;
    auto& process = per_process<ProcessState>();
    const std::lock_guard lock(process.mutex);
    int& reserved = process.reserved_blocks[&gpu];
    entry->second = std::min((gpu.identity().resident_blocks - reserved) * 3 / 4,
                             count * int(channels + cuda::max_transfer_blocks));
    reserved += entry->second;
    return entry->second;
  }

  const int count;
  std::mutex mutex;
  std::list<RankMemory> members;

 private:
  static void drop(Siblings* dropped) {
    auto& process = per_process<ProcessState>();
    const std::lock_guard lock(process.mutex);
    process.unused.push_back(dropped);
  }

  std::vector<std::pair<cuda::Gpu*, void*>> pinned_;
  std::span<std::byte> unclaimed_;
  std::map<const cuda::Gpu*, int> blocks_;
};

std::shared_ptr<RankMemory> RankMemory::make(const Context& context, cuda::Gpu& gpu,
                                             bool is_replacement) {
  const std::shared_ptr<Siblings> siblings = Siblings::of(context);
  std::unique_lock lock(siblings->mutex);
  RankMemory& memory = siblings->members.emplace_back(*siblings, context, gpu, is_replacement);
  // If one of these throws, what it has got is freed with the rest.
  memory.take_pinned(context);
  memory.make_pool();
  memory.make_direct_queues(context);
  return {siblings, &memory};
}

void RankMemory::free_unused() {
  auto& process = per_process<ProcessState>();
  std::unique_lock lock(process.mutex);
  const std::vector<Siblings*> unused = std::exchange(process.unused, {});
  lock.unlock();
  for (const Siblings* siblings : unused) delete siblings;

  lock.lock();
  std::list<ExportedPool> pools = std::exchange(process.exported, {});
  lock.unlock();
  pools.remove_if([](const ExportedPool& pool) {
    if (!pool.is_unused()) return false;
    pool.gpu->free_shared(pool.start);
    return true;
  });
  lock.lock();
  process.exported.splice(process.exported.end(), pools);
}

RankMemory::RankMemory(Siblings& siblings, const Context& context, cuda::Gpu& its_gpu,
                       bool is_replacement)
    : gpu(its_gpu),
      rank(context.rank),
      siblings_(siblings),
      reserved_blocks_(siblings.reserve_blocks(gpu)) {
  find_places(context.first_roster());
  const Settings& settings = context.settings;
  const bool may_map = !is_replacement && std::ranges::count(settings.transports, cuda_module) > 0;
  const bool all_may_map = may_map && host_places[rank] == context.size && !settings.survive &&
                           (siblings.count == 1 || siblings.count == context.size);
  card = {.nonce = random_number(),
          .process = per_process<ProcessState>().nonce,
          .uuid = gpu.identity().uuid,
          .buffer_bytes = settings.cuda_buffer,
          .proxy_bytes = proxy_bytes_for(settings.cuda_buffer, context.size, all_may_map),
          .may_map = uint16_t(may_map),
          .host_places = uint64_t(host_places[rank])};
}

RankMemory::~RankMemory() {
  for (const auto& [start, connection] : imports_) gpu.close(start);
  for (const Address start : allocations_) gpu.free(start);
  dma_buf_ = {};
  if (direct_queues) gpu.free_shared(direct_queues->start);
  if (card.pool == 0 || has_siblings()) return;

  ExportedPool pool{&gpu, card.pool};
  // No process can connect once the listener is shut down.
  if (importers_) shutdown(importers_.get(), SHUT_RDWR);
  while (Descriptor connection = importers_ ? accept_from(importers_) : Descriptor()) {
    pool.importers.push_back(std::move(connection));
  }
  auto& process = per_process<ProcessState>();
  const std::lock_guard lock(process.mutex);
  process.exported.push_back(std::move(pool));
}

bool RankMemory::has_siblings() const { return siblings_.count > 1; }

void RankMemory::find_places(const Roster& roster) {
  std::map<uint64_t, int> counts;
  for (int peer = 0; peer < roster.size(); ++peer) {
    places.push_back(counts[hosts_.emplace_back(roster.card(peer).host)]++);
  }
  for (const uint64_t host : hosts_) host_places.push_back(counts[host]);
}

void RankMemory::take_pinned(const Context& context) {
  constexpr size_t heap_bytes = 1 << 20;
  const size_t control_bytes = round_up(sizeof(cuda::Control), 128);
  const size_t order_bytes = 4096 + 512 * size_t(context.size);
  staging.slot_bytes =
      uint32_t(std::clamp<size_t>(card.buffer_bytes / 64 / 128 * 128, 256, 256 << 10));
  const size_t staging_bytes = PoolLayout::transfer_queue_bytes(staging.slot_bytes);
  const size_t bytes = control_bytes + order_bytes + staging_bytes + heap_bytes + card.proxy_bytes;
  std::byte* next = siblings_.claim_pinned(gpu, round_up(bytes, 4096));
  const auto take = [&](size_t size) { return std::span(std::exchange(next, next + size), size); };

  control = new (take(control_bytes).data()) cuda::Control{.go = 1};
  order_room = take(order_bytes);
  staging.queue = address_of(new (take(staging_bytes).data()) cuda::TransferWords());
  heap.emplace(take(heap_bytes), [this](size_t more) {
    const std::lock_guard lock(siblings_.mutex);
    return siblings_.pin(gpu, more);
  });
  proxy_queues = address_of(next);
}

// Only memory whose allocation may wait can be exported, so a rank with siblings exports none.
void RankMemory::make_pool() {
  const size_t bytes = layout_of(card, rank).bytes;
  card.pool =
      has_siblings() ? allocations_.emplace_back(gpu.allocate(bytes)) : gpu.allocate_shared(bytes);
  gpu.initialize(card.pool, bytes, card.pool + PoolLayout::stamp, uint32_t(card.nonce));
  last_collective = gpu.make_event();
  if (has_siblings() || card.may_map == 0 || host_places[rank] == 1) return;
  importers_ = listen_at(importers_address(card));
  if (!importers_) throw system_failure("listen for the processes that map CUDA memory");
  try {
    card.handle = gpu.export_memory(card.pool);
    card.has_handle = 1;
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): a peer that finds no handle says so.
  }
}

void RankMemory::make_direct_queues(const Context& context) {
  if (!context.settings.gpudirect || (card.may_map != 0 && host_places[rank] == context.size) ||
      context.size == 1)
    return;
  try {
    if (has_siblings()) throw Failure(TUTTI_UNSUPPORTED, "the process has several ranks");
    if (!gpu.identity().suits_gpudirect) {
      throw Failure(TUTTI_UNSUPPORTED, "the GPU has no dma-buf, or does not order a NIC's writes");
    }
    const size_t bytes = round_up(card.proxy_bytes, 2 << 20);
    direct_queues = {gpu.allocate_shared(bytes), bytes, -1};
    dma_buf_ = Descriptor([&] { return gpu.export_dma_buf(direct_queues->start, bytes); });
    direct_queues->dma_buf = dma_buf_.get();
    card.has_gpudirect = 1;
  } catch (const Failure& failure) {
    warn_once(context.settings.verbosity, fmt::format("GPUDirect is not used: {}", failure.what()));
  }
}

Address RankMemory::map(const GpuCard& its) {
  if (its.process == card.process) {
    std::unique_lock lock(siblings_.mutex);
    const auto found = std::ranges::find(siblings_.members, its.nonce,
                                         [](const RankMemory& one) { return one.card.nonce; });
    if (found == siblings_.members.end()) throw Malformed();
    lock.unlock();
    gpu.reach(found->gpu);
    return found->card.pool;
  }
  if (its.has_handle == 0 || card.has_handle == 0) {
    throw Failure(TUTTI_UNSUPPORTED, "a process has several ranks, or its driver has no CUDA IPC");
  }
  // The connection waits in the listener's backlog, so it is made at once or not at all.
  Descriptor connection = start_connecting(importers_address(its));
  if (!connection) throw system_failure("reach the process that owns the memory");
  const Address start = gpu.open(its.handle);
  const std::lock_guard lock(siblings_.mutex);
  return imports_.emplace_back(start, std::move(connection)).first;
}

Address RankMemory::allocate(size_t bytes) {
  const Address start = gpu.allocate(bytes);
  const std::lock_guard lock(siblings_.mutex);
  return allocations_.emplace_back(start);
}

uint32_t RankMemory::transfer_blocks() const {
  return std::clamp<int>(reserved_blocks_ / siblings_.count / 4, 1, cuda::max_transfer_blocks);
}

// Processes that share a GPU through MPS are resident together too.
uint32_t RankMemory::collective_blocks(int ranks_on_gpu) const {
  const int share = reserved_blocks_ / (ranks_on_gpu > 0 ? ranks_on_gpu : siblings_.count);
  return std::clamp<int>(share - int(transfer_blocks()), 1, cuda::max_channels);
}

void RankMemory::claim_stream(const cuda::StreamInfo& stream, size_t calls) {
  if (!has_siblings()) return;
  const std::lock_guard lock(siblings_.mutex);
  const uint64_t captured = stream.capture == stream_.capture ? captured_calls_ : 0;
  for (const RankMemory& other : siblings_.members) {
    const cuda::StreamInfo& theirs = other.stream_;
    const bool is_ahead =
        stream.capture != 0 ? other.captured_calls_ > captured : other.calls_ > calls_;
    if (&other.gpu != &gpu || theirs.capture != stream.capture || !is_ahead) continue;
    if (theirs.id == stream.id || (theirs.is_legacy && stream.is_blocking) ||
        (theirs.is_blocking && stream.is_legacy)) {
      refuse(
          "rank {} and rank {} share a GPU in one process, so each needs a stream of its own, and "
          "not the default one: there the first would wait for the second, which is behind it",
          other.rank, rank);
    }
  }
  stream_ = stream;
  captured_calls_ = captured + calls;
  if (stream.capture == 0) calls_ += calls;
}

}  // namespace tutti::device
