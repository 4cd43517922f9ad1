#include "tests/simulation/block.hpp"

#include <utility>

#include "tests/cuda/stand_in/host_block.hpp"
#include "tests/simulation/world.hpp"
#include "transports/cuda_ipc/kernel.hpp"

namespace tutti::simulation {
namespace {

class InterleavedBlock : public stand_in::HostBlock<> {
 public:
  InterleavedBlock(uint32_t block, uint32_t blocks, uint32_t seed,
                   const std::function<void()>& between)
      : HostBlock(block, blocks, seed), between_(between) {}

  void each(const auto& body) {
    HostBlock::each(body);
    between_();
  }
  // Nothing else runs during a pause, so a question that is repeated after one keeps its answer.
  bool any(const auto& question) {
    if (std::exchange(pauses, 0) > 0 && asked_ == &question) return true;
    asked_ = &question;
    const bool answer = HostBlock::any(question);
    between_();
    return answer;
  }
  static void pause() { require(++pauses < 1000, "a thread spins for packets that never come"); }

 private:
  static inline int pauses = 0;  // Since the last question.

  const std::function<void()>& between_;
  const void* asked_ = nullptr;
};

}  // namespace

void run_block(const cuda::Launch& launch, uint32_t block, uint32_t blocks, uint32_t seed,
               const std::function<void()>& between) {
  InterleavedBlock machine(block, blocks, seed, between);
  cuda::Shared shared;
  std::memset(static_cast<void*>(&shared), 0xcd, sizeof shared);
  cuda::Kernel(machine, shared, launch).run();
}

}  // namespace tutti::simulation
