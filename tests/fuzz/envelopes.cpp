// A peer's point-to-point packets, among this rank's own sends, receives, probes, timeouts and
// resets. Some transfers have a GPU's end.
#include <bit>

#include "lib/engine/p2p/match_queue.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "transports/tcp/tcp.hpp"

namespace tutti::testing {
namespace {

// A GPU's end, whose answers are the bits of one number in turn.
class FuzzedEnd final : public DeviceEnd {
 public:
  explicit FuzzedEnd(uint8_t answers) : answers_(answers) {}

  std::optional<Bytes> answer_offer() override {
    assert(!has_route_ && !streams_);
    if (!answer()) return std::nullopt;
    has_route_ = answer();
    return Bytes(has_route_ ? 1 : 0);
  }
  void on_answer(bool streams) override {
    assert(has_route_);
    has_route_ = false;
    streams_ = streams;
  }
  [[nodiscard]] bool has_streamed() const override {
    assert(streams_);
    return answer();
  }
  bool take_route(std::span<const std::byte> route) override {
    assert(!streams_);
    return streams_ = !route.empty() && answer();
  }
  [[nodiscard]] bool is_set_aside() const override { return answer(); }

 private:
  bool answer() const { return (answers_ = std::rotr(answers_, 1)) % 2 != 0; }

  mutable uint8_t answers_;
  bool has_route_ = false;
  bool streams_ = false;
};

// Each buffer has its exact size, so that the sanitizer sees any write beyond it.
struct Posted {
  Transfer transfer;
  Bytes buffer;
  size_t probed_count = 0;
  tutti_dtype probed_dtype = TUTTI_UINT8;
  std::optional<FuzzedEnd> device_end;
};

void prepare(Posted& posted, size_t choice, size_t count) {
  posted.buffer.resize(count == UINT8_MAX ? max_eager_bytes + 1 : count % 4);
  posted.transfer = {.kind = static_cast<Transfer::Kind>(choice % 3),
                     .peer = 1,
                     .tag = choice / 3 % 2,
                     .block = {posted.buffer.data(), posted.buffer.size()},
                     .probed_count = &posted.probed_count,
                     .probed_dtype = &posted.probed_dtype,
                     .timeout = 1};
  // A message with no data never has a device end.
  if (choice >= 128 && !posted.buffer.empty() && posted.transfer.kind != Transfer::Kind::probe)
    posted.transfer.device_end = &posted.device_end.emplace(~(count / 4));
}

// Random bytes are seldom an envelope, so most packets get a good one or nothing.
Bytes payload_for(Packet packet, Input& input) {
  const size_t choice = take_byte(input);
  if (choice >= 128) {
    const Input raw = take(input, choice - 128);
    return {raw.begin(), raw.end()};
  }
  Bytes data(choice % 4);
  if (packet > Packet::lost) return data;
  const Envelope envelope{choice / 4 % 2,
                          data.size(),
                          TUTTI_UINT8,
                          choice < 112 ? "" : "label",
                          packet == Packet::eager ? data : Input(),
                          choice / 8 % 2 == 1};
  Bytes bytes(envelope.size());
  envelope.write(bytes.data());
  return bytes;
}

}  // namespace

void fuzz(Input input) {
  const SocketPair pair;
  const std::unique_ptr<Link> link = make_tcp_transport()->connect({std::array{pair.near.get()}});
  const std::unique_ptr<Link> peer = make_tcp_transport()->connect({std::array{pair.far.get()}});
  WorkPool pool;
  Work work(pool);
  std::deque<Posted> posted;
  size_t finished = 0;
  const MatchQueue::Finish finish = [&](const Transfer&, Work&, const Failure*) { ++finished; };
  MatchQueue queue(0, 1, finish);
  const Failure failure(TUTTI_TIMEOUT, "too late");

  try {
    uint64_t envelopes = 0;
    for (double time = 0; !input.empty(); queue.advance(*link)) {
      const size_t action = take_byte(input) % 19;
      const size_t choice = take_byte(input);
      if (action > 15) {
        prepare(posted.emplace_back(), choice, take_byte(input));
        queue.add(posted.back().transfer, work);
      } else if (action == 15) {
        queue.lose_link(failure);
      } else if (action == 14) {
        queue.expire(++time, [&](const Transfer&) -> const Failure& { return failure; });
      } else if (peer->has_room(0)) {
        const auto packet = static_cast<Packet>(action);
        // An envelope with any other number than the next ends the run at once.
        const uint64_t number = packet <= Packet::lost && choice < 240 ? ++envelopes : choice % 4;
        peer->send(signature_of(packet, number), payload_for(packet, input), Lending::copy);
      }
    }
  } catch (const Failure&) {
    // The communicator would now fail, and discard what is left.
  }
  queue.fail_all(failure);
  assert(finished == posted.size());
}

}  // namespace tutti::testing
