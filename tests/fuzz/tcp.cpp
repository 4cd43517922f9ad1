// The messages of a TCP link, in pieces of any size.
#include "transports/tcp/tcp.hpp"

#include "tests/fuzz/fuzz.hpp"

namespace tutti::testing {

void fuzz(Input input) {
  const size_t piece = 1 + take_byte(input) * 4;
  const bool own_target = take_byte(input) % 2 == 0;
  const SocketPair pair;
  const std::unique_ptr<Link> link = make_tcp_transport()->connect({std::array{pair.near.get()}});
  Bytes target;
  for (Input unread = input; !input.empty();) {
    pair.feed(take(input, piece));
    while (const Message* message = link->peek()) {
      assert(message->size <= max_message_bytes);
      target.resize(message->size);
      const std::byte* data = message->data;
      if (data == nullptr) data = link->fetch(own_target ? target.data() : nullptr);
      if (data == nullptr) break;
      // The stream itself is the reference: a signature, a size, and that many bytes.
      const auto signature = decode<uint64_t>(take(unread, 8));
      const Input bytes = take(unread, decode<uint64_t>(take(unread, 8)));
      assert(signature == message->signature);
      assert(std::ranges::equal(bytes, std::span(data, message->size)));
      const bool intact = link->release();
      assert(intact);
    }
  }
}

}  // namespace tutti::testing
