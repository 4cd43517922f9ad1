// TLS records: a stranger's in place of a handshake, or a peer's with bytes changed on their way.
#include "tests/fuzz/fuzz.hpp"
#include "tests/transports/tls_pair.hpp"

namespace tutti::testing {

void fuzz(Input input) {
  const size_t choice = take_byte(input);
  const size_t piece = 1 + take_byte(input);
  TlsEnd client(TlsSession::Role::client, {"key"}, 3);
  TlsEnd server(TlsSession::Role::server, {"key"}, 3);
  TlsEnd& reader = choice % 2 == 0 ? server : client;
  TlsEnd& writer = choice % 2 == 0 ? client : server;
  const bool is_established = choice / 2 % 2 == 0;
  const Bytes sent(20, std::byte{'x'});
  if (is_established) shake_hands(client, server);
  if (choice / 4 % 2 == 0) reader.tls->read_ahead();
  for (int record = 0; record < 4; ++record) writer.tls->write(sent);

  // The input changes what the writer has put on the wire, and goes on beyond its end.
  Bytes wire = writer.take();
  wire.resize(std::max(wire.size(), input.size()));
  for (size_t index = 0; index < input.size(); ++index) wire[index] ^= input[index];
  size_t received = 0;
  for (Input rest = wire; !rest.empty();) {
    reader.give(take(rest, piece));
    for (Bytes bytes(sent.size());; ++received) {
      const std::optional<size_t> count = reader.tls->read(bytes);
      if (!count) return;
      if (*count == 0) break;
      assert(is_established && bytes == sent && received < 4);
    }
  }
}

}  // namespace tutti::testing
