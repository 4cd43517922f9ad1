// A peer's point-to-point packets, among this rank's own sends, receives, probes, timeouts and
// resets.
#include "lib/engine/p2p/match_queue.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "transports/tcp/tcp.hpp"

namespace tutti::testing {
namespace {

// Each buffer has its exact size, so that the sanitizer sees any write beyond it.
struct Posted {
  Transfer transfer;
  Bytes buffer;
  size_t probed_count = 0;
  tutti_dtype probed_dtype = TUTTI_UINT8;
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
  const Envelope envelope{choice / 4 % 2, data.size(), TUTTI_UINT8, choice < 112 ? "" : "label",
                          packet == Packet::eager ? data : Input()};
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
      const size_t action = take_byte(input) % 17;
      const size_t choice = take_byte(input);
      if (action > 13) {
        prepare(posted.emplace_back(), choice, take_byte(input));
        queue.add(posted.back().transfer, work);
      } else if (action == 13) {
        queue.lose_link(failure);
      } else if (action == 12) {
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
