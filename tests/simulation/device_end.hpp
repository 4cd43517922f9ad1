// A GPU's end of a send or a receive that answers at random and late. It throws a Violation when
// the queue breaks the order of lib/engine/p2p/device_end.hpp.
#pragma once

#include <deque>

#include "lib/engine/operation.hpp"
#include "lib/engine/p2p/device_end.hpp"
#include "tests/simulation/world.hpp"

namespace tutti::simulation {

class SimulatedEnd final : public DeviceEnd {
 public:
  // What a route names.
  struct Queue {
    int receiver;
    Bytes data;
    Time filled_at = never;
  };

  // A send's data leaves the transfer's block, and comes back when it is set aside.
  SimulatedEnd(World& world, std::deque<Queue>& queues, int rank, const Transfer& transfer);

  std::optional<Bytes> answer_offer() override;
  void on_answer(bool streams) override;
  [[nodiscard]] bool has_streamed() const override;
  bool take_route(std::span<const std::byte> route) override;
  [[nodiscard]] bool is_set_aside() const override;

  // The transfer has ended. Its block then has what the GPU's buffer would.
  void finish(bool has_succeeded);

 private:
  enum class Path : uint8_t { undecided, routed, streams, through_host, ended };

  [[nodiscard]] Time wake_later(int rank) const;

  World& world_;
  std::deque<Queue>& queues_;
  const int rank_;
  const bool sends_;
  const std::span<std::byte> block_;
  Bytes on_device_;
  Path path_ = Path::undecided;
  size_t queue_ = 0;
  Time ready_at_ = never;  // When a receive can answer, or a send is set aside.
};

}  // namespace tutti::simulation
