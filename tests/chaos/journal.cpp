#include "tests/chaos/journal.hpp"

#include <sys/mman.h>

#include <system_error>
#include <thread>

namespace tutti::testing::chaos {
namespace {

std::string short_name(uint64_t comm) { return fmt::format("comm {:x}", comm & 0xffff); }

std::string bits_of(uint32_t mask) {
  std::string ranks;
  for (int rank = 0; rank < max_ranks; ++rank) {
    if ((mask >> rank & 1) != 0) ranks += std::to_string(rank);
  }
  return "{" + ranks + "}";
}

}  // namespace

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void sleep_seconds(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

void Semaphore::wait_for(double seconds) {
  const auto nanoseconds = static_cast<int64_t>((now() + seconds) * 1e9);
  const timespec deadline{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  sem_clockwait(&semaphore_, CLOCK_MONOTONIC, &deadline);
}

std::shared_ptr<void> map_shared(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  return {memory, [bytes](void* start) { munmap(start, bytes); }};
}

std::string describe(const Event& event, double origin) {
  std::string text = fmt::format("{:.4f} ", event.began - origin);
  if (event.comm != 0) text += fmt::format("{} rank {}: ", short_name(event.comm), event.rank);
  if (event.phase == Phase::message) {
    text += fmt::format("{} {} of {} bytes, tag {}, peer {}", event.sends ? "send" : "receive",
                        event.index, event.bytes, event.call, event.peer);
  } else {
    text += name_of(event.phase);
    if (event.call >= 0)
      text += fmt::format(" {}{}", event.call, event.is_mismatched ? ", mismatched" : "");
  }
  if (event.is_dropped) text += ", handle dropped";
  if (event.received >= 0) text += fmt::format(", got {}", event.received);
  if (!event.has_ended()) return event.is_dropped ? text : text + " -> never returned";

  text += fmt::format(" -> {:.4f}", event.ended - origin);
  if (event.mask != 0) text += " active " + bits_of(event.mask);
  if (event.admitted != 0) text += " admitted " + bits_of(event.admitted);
  if (event.child_size != 0) {
    text += fmt::format(" {} rank {} of {}", short_name(event.child), event.child_rank,
                        event.child_size);
  }
  if (event.status == TUTTI_OK) return text;
  return text + fmt::format(" {}status {}: {}", event.is_fatal ? "fatal " : "",
                            static_cast<int>(event.status), event.error.data());
}

}  // namespace tutti::testing::chaos
