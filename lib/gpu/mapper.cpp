#include "lib/gpu/mapper.hpp"

namespace tutti::device {

Mapper::Mapper(RankMemory& memory, const Settings& settings, Hooks hooks)
    : memory_(memory),
      verbosity_(settings.verbosity),
      hooks_(std::move(hooks)),
      answers_(memory.heap->take(2 * sizeof(uint64_t))),
      thread_(start_thread("tutti-mapper", settings.cpus, [this] { run(); })) {}

void Mapper::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

void Mapper::request(const GpuCard& card, int peer) {
  const std::lock_guard lock(mutex_);
  if (!pools_.try_emplace(card.nonce).second) return;
  requests_.emplace_back(card, peer);
  changed_.notify_one();
}

std::optional<Address> Mapper::find(const GpuCard& card) const {
  const std::lock_guard lock(mutex_);
  const auto found = pools_.find(card.nonce);
  return found == pools_.end() ? std::nullopt : found->second;
}

void Mapper::warn(int peer, std::string_view why) {
  if (has_warned_.exchange(true)) return;
  log(verbosity_, TUTTI_LOG_WARN,
      fmt::format(
          "rank {} cannot map the CUDA memory of rank {}, so their data goes through the host: {}",
          memory_.rank, peer, why));
}

// Some drivers report peer access that does not work, as behind an IOMMU or with PCIe's ACS.
Address Mapper::map(const GpuCard& card, int peer) try {
  const Address pool = memory_.map(card);
  auto* const answers = new (answers_.get()) std::array<uint64_t, 2>{};
  const uint64_t value = random_number();
  memory_.gpu.probe({pool + PoolLayout::stamp,
                     pool + PoolLayout::probed_word(memory_.places[memory_.rank]), value,
                     address_of(answers)});
  if (*answers == std::array{cuda::packet_of(card.nonce, card.nonce), value}) return pool;
  warn(peer, "the driver reports peer access, but bytes do not cross; check the IOMMU and ACS");
  return 0;
} catch (const std::exception&) {
  warn(peer, current_failure().what());
  return 0;
}

void Mapper::run() {
  for (std::unique_lock lock(mutex_); !stopping_; lock.lock()) {
    changed_.wait_for(lock, as_duration(max_sleep_seconds),
                      [&] { return stopping_ || !requests_.empty(); });
    if (!stopping_ && !requests_.empty()) {
      const auto [card, peer] = requests_.front();
      requests_.pop_front();
      lock.unlock();
      const Address pool = map(card, peer);
      lock.lock();
      pools_[card.nonce] = pool;
      lock.unlock();
      hooks_.on_mapped();
      continue;
    }
    lock.unlock();
    try {
      if (hooks_.has_kernels()) memory_.gpu.check();
    } catch (const std::exception&) {
      hooks_.on_error(current_failure());
    }
  }
}

}  // namespace tutti::device
