// The frames of a control connection, which anyone can send, in pieces of any size.
#include "lib/control/frame_stream.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tutti::testing {
namespace {

constexpr size_t limit = 300;

// A plain reading of the whole stream.
std::vector<Bytes> bodies_in(Input stream) {
  std::vector<Bytes> bodies;
  while (stream.size() >= 24 && std::memcmp(take(stream, 4).data(), "tuti", 4) == 0) {
    const auto length = decode<uint32_t>(take(stream, 4));
    take(stream, sizeof(Mac));
    if (length > limit || length > stream.size()) break;
    const Input body = take(stream, length);
    bodies.emplace_back(body.begin(), body.end());
  }
  return bodies;
}

}  // namespace

void fuzz(Input input) {
  const size_t piece = 1 + take_byte(input);
  const std::vector<Bytes> expected = bodies_in(input);
  SocketPair pair;
  FrameStream frames(std::move(pair.near));
  std::vector<Bytes> bodies;
  while (!input.empty() && !frames.ended()) {
    pair.feed(take(input, piece));
    while (std::optional<Frame> frame = frames.receive(limit)) {
      assert(!frame->verify("a key that the sender lacks"));
      bodies.push_back(std::move(frame->body));
    }
  }
  assert(bodies == expected);
}

}  // namespace tutti::testing
