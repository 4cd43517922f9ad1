// The TLS session alone: against itself over a wire that misbehaves, and against `openssl`.
#include <fmt/format.h>
#include <openssl/crypto.h>

#include <catch2/catch.hpp>
#include <random>

#include "tests/support/job.hpp"
#include "tests/tools/program.hpp"
#include "tests/transports/tls_pair.hpp"

namespace tutti::testing {
namespace {

using enum TlsSession::Role;

Bytes bytes_of(std::string_view text) {
  const auto bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

// Pieces that go from one end to the other.
struct Flow {
  Flow(TlsEnd& its_from, TlsEnd& its_to, const std::vector<size_t>& sizes, uint64_t seed)
      : from(its_from), to(its_to) {
    std::mt19937_64 random(seed);
    for (const size_t size : sizes) {
      std::ranges::generate(sent.emplace_back(size), [&] { return std::byte(random()); });
      received.emplace_back(size);
    }
  }

  // Moves up to `most` bytes over the wire. Returns whether anything has happened.
  bool advance(size_t most) {
    const auto before =
        std::tuple(writer.piece, writer.offset, reader.piece, reader.offset, passed);
    writer.advance(sent, [&](auto rest) { return from.tls->write(rest); });
    for (const std::byte byte : from.take(most)) {
      on_wire.push_back(recording.size() == damaged_byte ? byte ^ damage : byte);
      recording.push_back(byte);
    }
    passed += to.give(std::span(on_wire).subspan(passed));
    reader.advance(received, [&](auto rest) { return to.tls->read(rest); });
    return before != std::tuple(writer.piece, writer.offset, reader.piece, reader.offset, passed);
  }

  struct Position {
    void advance(std::vector<Bytes>& pieces, const auto& move) {
      if (piece == pieces.size() || error) return;
      const std::optional<size_t> count = move(std::span(pieces[piece]).subspan(offset));
      if (!count) error = errno;
      offset += count.value_or(0);
      if (offset < pieces[piece].size()) return;
      ++piece;
      offset = 0;
    }

    size_t piece = 0;
    size_t offset = 0;
    std::optional<int> error;
  };

  TlsEnd& from;
  TlsEnd& to;
  std::vector<Bytes> sent, received;
  Position writer, reader;
  Bytes recording, on_wire;
  size_t passed = 0;
  size_t damaged_byte = SIZE_MAX;
  std::byte damage{};
};

void run_flows(
    Flow& forth, Flow& back, const std::function<size_t()>& most = [] { return 4096; }) {
  for (int idle = 0; idle < 2;) {
    const bool has_moved = forth.advance(most());
    idle = back.advance(most()) || has_moved ? 0 : idle + 1;
  }
}

TEST_CASE(
    "TLS carries pieces of any size through many changes of key, however the wire cuts them") {
  const uint64_t seed = GENERATE(range(0, 6));
  std::mt19937_64 random(seed);
  const auto size = [&](int bits) { return 1 + random() % (size_t{1} << random() % bits); };
  std::vector<size_t> sizes{16383, 16384, 16385, 128 << 10};
  while (sizes.size() < 100) sizes.push_back(size(20));
  TlsEnd one(client, {"key"}, 2 + seed), other(server, {"another", "key", "a third"}, 2 + seed);
  if (seed % 2 == 1) one.tls->read_ahead(), other.tls->read_ahead();
  Flow forth(one, other, sizes, seed), back(other, one, sizes, ~seed);
  run_flows(forth, back, [&] { return size(18); });
  CHECK((forth.received == forth.sent && back.received == back.sent));
  CHECK(other.tls->identity() == psk_of("key").identity);
}

TEST_CASE("TLS changes its key before it has written too many records with one") {
  const auto bytes_on_wire = [](uint64_t records_per_key) {
    TlsEnd one(client, {"key"}, records_per_key), other(server, {"key"}, records_per_key);
    shake_hands(one, other);
    for (int record = 0; record < 10; ++record) one.tls->write(bytes_of("data"));
    return one.take().size();
  };
  constexpr size_t key_update_record_bytes = 27;
  CHECK(bytes_on_wire(4) == bytes_on_wire(1000) + 3 * key_update_record_bytes);
}

TEST_CASE("no changed byte gets through TLS, and none in the data is waited out") {
  const std::vector<size_t> sizes{16, 1, 16, 40};
  const bool from_client = GENERATE(true, false);

  const size_t data_bytes = 73 + sizes.size() * 22 + 27;  // With the records, and one new key.
  // A handshake is slow, so only every fifth of its bytes is tried.
  for (size_t byte = 0, step = 5;; byte += step) {
    TlsEnd one(client, {"key"}, 3), other(server, {"key"}, 3);
    Flow forth(one, other, sizes, 1), back(other, one, sizes, 2);
    Flow& flow = from_client ? forth : back;
    flow.damaged_byte = byte;
    flow.damage = std::byte(byte % 2 == 0 ? 0x80 : 0x01);
    run_flows(forth, back);
    INFO("byte " << byte);
    for (const Flow* each : {&forth, &back}) {
      for (size_t piece = 0; piece < each->reader.piece; ++piece) {
        REQUIRE(each->received[piece] == each->sent[piece]);
      }
    }
    const bool was_established = flow.writer.piece == sizes.size();
    if (!was_established) continue;
    if (byte + step >= flow.recording.size() - data_bytes) step = 1;
    if (byte >= flow.recording.size()) {
      CHECK(flow.received == flow.sent);
      return;
    }
    if (byte >= flow.recording.size() - data_bytes) REQUIRE(flow.reader.error == EBADMSG);
  }
}

TEST_CASE("a recorded TLS connection cannot be replayed") {
  TlsEnd one(client, {"key"}), other(server, {"key"}), later(server, {"key"});
  Flow forth(one, other, {100}, 1), back(other, one, {100}, 2);
  run_flows(forth, back);
  REQUIRE(forth.received == forth.sent);
  later.give(forth.recording);
  Bytes piece(100);
  const std::optional<size_t> count = later.tls->read(piece);
  const int error = errno;
  CHECK(!count);
  CHECK(error == EBADMSG);
}

TEST_CASE("a hello in countless small records is given up after a few") {
  TlsEnd one(client, {"key"}), other(server, {"key"});
  one.tls->write({});
  const Bytes hello = one.take();
  Bytes records;
  for (const std::byte byte : std::span(hello).subspan(5)) {
    records.insert(records.end(), {hello[0], hello[1], hello[2], std::byte{0}, std::byte{1}, byte});
  }
  other.give(records);
  CHECK(!other.tls->write({}));
  CHECK(read_some(other.socket.get(), records) > records.size() - 120);
}

TEST_CASE("both ends of TLS learn that their keys differ") {
  TlsEnd one(client, {"key"}), other(server, {"another"});
  Flow forth(one, other, {1}, 1), back(other, one, {1}, 2);
  run_flows(forth, back);
  CHECK(forth.writer.error.value_or(0) == EKEYREJECTED);
  CHECK(forth.reader.error.value_or(0) == EKEYREJECTED);
}

TEST_CASE("TLS fails, and does not crash, after the application has cleaned OpenSSL up") {
  if (sanitized) return;  // The sessions can no longer be freed.
  run({.size = 1, .init = false}, [](Rank&) {
    TlsEnd one(client, {"key"}), other(server, {"key"});
    shake_hands(one, other);
    RANK_CHECK(one.tls->write(bytes_of("before")) == 6);
    other.give(one.take());
    OPENSSL_cleanup();
    Bytes piece(6);
    RANK_CHECK(!one.tls->write(bytes_of("after")) && !other.tls->read(piece));
  });
}

// Waits for one line from the peer. Returns it, or else the error's text.
std::string line_from(TlsSession& tls, int socket) {
  for (std::array<char, 100> line{};;) {
    const std::optional<size_t> count = tls.read(std::as_writable_bytes(std::span(line)));
    if (!count) return std::generic_category().message(errno);
    if (*count > 0) return {line.data(), *count};
    pollfd entry{socket, tls.poll_events(POLLIN), 0};
    if (poll(&entry, 1, 60'000) != 1) return "nothing came";
  }
}

TEST_CASE("openssl's own client finds TLS 1.3, the key, and an ephemeral exchange") {
  const Folder folder;
  const tutti::Descriptor listener = listen_at(Address::loopback(0));
  Script peer(folder, fmt::format("echo hello | openssl s_client -ign_eof -connect {} -psk {} "
                                  "-psk_identity job -groups X25519",
                                  local_address(listener).value_or(Address()).text(),
                                  std::string(64, '4')));
  tutti::Descriptor socket;
  await("the client", [&] { return bool(socket = accept_from(listener)); });
  TlsSession tls(socket.get(), server, {{"job", std::string(32, 0x44)}});
  CHECK(line_from(tls, socket.get()) == "hello\n");
  CHECK(tls.write(bytes_of("hello again\n")) == 12);
  shutdown(socket.get(), SHUT_WR);
  CHECK_THAT(peer.finish().out, Catch::Contains("Reused, TLSv1.3") &&
                                    Catch::Contains("Server Temp Key: X25519") &&
                                    Catch::Contains("hello again"));
}

TEST_CASE("a TLS server that shows a certificate in place of the key gets no data") {
  const Folder folder;
  const ReservedPort port;
  const Script peer(
      folder,
      "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -keyout key -out certificate &&"
      "exec openssl s_server -www -key key -cert certificate -accept " +
          port.address());
  await("the server", [&] { return contains(peer.out(), "ACCEPT"); });
  const tutti::Descriptor socket = start_connecting(Address::loopback(port.number()));
  TlsSession tls(socket.get(), client, {psk_of("key")});
  CHECK(line_from(tls, socket.get()) == std::generic_category().message(EKEYREJECTED));
  CHECK(!tls.write(bytes_of("GET /\n")));
}

}  // namespace
}  // namespace tutti::testing
