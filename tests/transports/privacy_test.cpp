// What others on the network can see and do while a job runs between hosts.
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>

#include <catch2/catch.hpp>
#include <filesystem>
#include <thread>

#include "lib/bootstrap/protocol.hpp"
#include "tests/failures/faults.hpp"
#include "tests/support/messages.hpp"
#include "tests/tools/program.hpp"
#include "tests/transports/own_sockets.hpp"
#include "tests/transports/tls_pair.hpp"

namespace tutti::testing {
namespace {

// Every packet that passes an interface of this host from now on.
class Capture {
 public:
  explicit Capture(const char* interface)
      : socket_(socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, 0), "socket") {
    const int room = 256 << 20;
    const sockaddr_ll all{AF_PACKET, htons(ETH_P_ALL), int(if_nametoindex(interface))};
    RANK_CHECK(setsockopt(socket_.get(), SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room) == 0 &&
               bind(socket_.get(), reinterpret_cast<const sockaddr*>(&all), sizeof all) == 0);
  }

  [[nodiscard]] std::string take() const {
    std::string all, packet(256 << 10, 0);
    for (ssize_t size = 0; (size = recv(socket_.get(), packet.data(), packet.size(), 0)) > 0;) {
      all.append(packet, 0, size);
    }
    return all;
  }

 private:
  Descriptor socket_;
};

constexpr std::string_view weights = "private weights.";
constexpr std::string_view private_label = "private label";
constexpr size_t copies = 20'000;

void pass_weights(tutti_comm* comm, int rank) {
  for (const size_t count : {size_t{1}, copies}) {
    std::string mine, got(count * weights.size(), 0);
    while (mine.size() < got.size()) mine += weights;
    const tutti_options options{.struct_size = sizeof options, .label = private_label.data()};
    RANK_OK(tutti_allreduce(comm, mine.data(), got.data(), got.size(), TUTTI_UINT8, TUTTI_MAX,
                            &options, nullptr));
    RANK_CHECK(std::exchange(got, std::string(got.size(), 0)) == mine);
    RANK_OK(rank == 0
                ? tutti_send(comm, mine.data(), mine.size(), TUTTI_UINT8, 1, 0, nullptr, nullptr)
                : tutti_recv(comm, got.data(), got.size(), TUTTI_UINT8, 0, 0, nullptr, nullptr));
    RANK_CHECK(rank == 0 || got == mine);
  }
}

TEST_CASE("a capture between hosts shows no data, unless encryption is off, and never a label") {
  if (!Hosts::available()) return;
  const Settings settings = GENERATE(Settings{}, Settings{{"survive", "1"}, {"connections", "3"}},
                                     Settings{{"encryption", "0"}});
  const Hosts hosts(2);
  JobOptions options = across(hosts, 2, 2, settings);
  options.init = false;
  run(options, [&](Rank& me) {
    const Capture capture("eth0");
    me.meet("capturing");
    RANK_OK(me.init());
    tutti_comm* part = nullptr;
    RANK_OK(tutti_comm_split(me.comm, 0, 0, nullptr, &part));
    for (tutti_comm* comm : {me.comm, part}) pass_weights(comm, me.rank);
    RANK_OK(tutti_comm_destroy(part));
    RANK_OK(me.destroy());
    const std::string packets = capture.take();
    RANK_CHECK(packets.size() > 6 * copies * weights.size(), "only {} bytes", packets.size());
    RANK_CHECK(contains(packets, weights) == settings.contains("encryption"));
    // Frames begin with "tuti" and a length, and cards name their host and their Unix socket.
    for (const std::string_view text : {private_label, {"host1"}, {"tutti-"}}) {
      RANK_CHECK(!contains(packets, text), "{}", text);
    }
  });
}

TEST_CASE("TCP within a host is not encrypted, whichever of its addresses is used") {
  if (!Hosts::available()) return;
  const Hosts hosts(1);
  const std::string interface = GENERATE("lo", "eth0");
  JobOptions options = across(hosts, 1, 2, {{"transports", "tcp"}, {"interface", interface}});
  options.init = false;
  run(options, [&](Rank& me) {
    const Capture capture("lo");
    me.meet("capturing");
    RANK_OK(me.init());
    pass_weights(me.comm, me.rank);
    const std::string packets = capture.take();
    RANK_CHECK(contains(packets, weights) &&
               !contains(packets, psk_of(JoinKey::of("", {}).key).identity));
  });
}

TEST_CASE("ranks that differ in encryption fail init, whichever of them has it off") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  const int plain_rank = GENERATE(0, 1);
  JobOptions options = across(hosts, 2, 2, {});
  options.init = false;
  run(options, [&](Rank& me) {
    if (me.rank == plain_rank) me.settings["encryption"] = "off";
    RANK_FAILS(me.init(), TUTTI_MISMATCH, "encryption=0", "encryption=1");
  });
}

TEST_CASE("a rank on another host with another secret is turned away") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  JobOptions options = across(hosts, 2, 2, {});
  options.init = false;
  run(options, [&](Rank& me) {
    me.settings["secret"] = std::to_string(me.rank);
    // Rank 0 gives up only after rank 1 has.
    if (me.rank == 1) me.settings["timeout"] = short_setting;
    const auto config = make_config(me.settings);
    const auto tried = [](void* board) { return static_cast<Board*>(board)->count("tried"); };
    RANK_OK(tutti_config_set_interrupt(config.get(), tried, &me.board));
    const tutti_status status = tutti_comm_init(config.get(), &me.comm);
    if (me.rank == 0) return RANK_FAILS(status, TUTTI_ABORTED);
    RANK_FAILS(status, TUTTI_TIMEOUT, "somebody else listens there", "the same secret and name");
    me.signal("tried");
  });
}

// Overwrites four bytes in the next large packet that comes to the host.
void damage_a_packet(const Hosts& hosts, int host) {
  std::ignore = hosts.run(
      host,
      "nft 'add table inet damage; add chain inet damage in { type filter hook prerouting priority "
      "0; }; "
      "add rule inet damage in meta l4proto tcp meta length > 1400 numgen inc mod 1000000 0 "
      "@th,8000,32 set 0x12345678'");
}

TEST_CASE("a byte that is changed between hosts is an error that names the link") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  const bool is_collective = GENERATE(true, false);
  damage_a_packet(hosts, 1);
  run(across(hosts, 2, 2, {}), [&](Rank& me) {
    std::vector<char> data(is_collective ? 1 << 20 : 4000);
    if (!is_collective && me.rank == 0)
      return send(me, {1, 0, data.size()}), void(me.await("failed"));
    const tutti_status status =
        is_collective ? tutti_allreduce(me.comm, data.data(), data.data(), data.size(), TUTTI_UINT8,
                                        TUTTI_MAX, nullptr, nullptr)
                      : Receive(me, {0, 0, data.size()}).finish();
    RANK_FAILS(status, TUTTI_PEER_LOST, "rank 0 (host host0",
               "a byte was changed on the link from 192.0.2.1:", " to 192.0.2.2:");
    me.signal("failed");
    std::ignore = me.destroy();
  });
}

TEST_CASE("ranks that survive repeat a call in which a byte was changed, and name the link") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  damage_a_packet(hosts, 1);
  Job job(across(hosts, 2, 2, {{"survive", "1"}}), [](Rank& me) { check(me, {.count = 100'000}); });
  job.finish();
  CHECK_THAT(job.output(1), Catch::Contains("a byte was changed on the link from 192.0.2.1:"));
}

// Waits until host 0 listens at the port, and sends the bytes.
tutti::Descriptor call_host0(uint16_t port, std::span<const std::byte> bytes) {
  for (;; std::this_thread::sleep_for(2ms)) {
    tutti::Descriptor socket =
        start_connecting(Address::parse_numeric(Hosts::ipv4(0), port).value_or(Address()));
    pollfd entry{socket.get(), POLLOUT, 0};
    if (!socket || poll(&entry, 1, -1) != 1 || entry.revents != POLLOUT) continue;
    write_some(socket.get(), bytes);
    return socket;
  }
}

TEST_CASE("plain text from another host is refused, although it has the right key") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  JobOptions options = across(hosts, 2, 2, {});
  options.init = false;
  run(options, [&](Rank& me) {
    if (me.rank == 1) {
      // If the root took this, its init would fail for the size.
      FrameStream frames(call_host0(29500, {}));
      frames.send(Frame(JoinKey::of("", {}).key, encode(Hello{.rank = 1, .size = 7})));
      std::optional<Frame> answer;
      while (!(answer = frames.receive(1000))) RANK_CHECK(!frames.ended());
      RANK_CHECK(answer->body == tutti::encode(tls_demand));
    }
    RANK_OK(me.init());
    check(me, {.count = 1000});
  });
}

TEST_CASE("a rank reaches rank 0 through a port that is forwarded from loopback") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  std::ignore =
      hosts.run(1,
                "echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; nft 'add table ip t; "
                "add chain ip t out { type nat hook output priority 0; }; "
                "add chain ip t post { type nat hook postrouting priority 0; }; "
                "add rule ip t out tcp dport 1234 dnat to 192.0.2.1:29500; "
                "add rule ip t post oif eth0 masquerade'");
  JobOptions options = across(hosts, 2, 2, {});
  options.init = false;
  run(options, [&](Rank& me) {
    if (me.rank == 1) me.settings["address"] = "127.0.0.1:1234";
    RANK_OK(me.init());
    check(me, {.count = 1000});
  });
}

// A silent connection is dropped only after 5 s, so a job that waited for one would time out.
TEST_CASE("strangers from another host take few descriptors, and do not hold up the job") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  JobOptions options =
      across(hosts, 2, 2, {{"secret", "ours"}, {"survive", "1"}, {"ports", "6000"}});
  options.init = false;
  run(options, [&](Rank& me) {
    const rlimit descriptors{me.rank == 0 ? 400U : 4000U, 4000};
    RANK_CHECK(setrlimit(RLIMIT_NOFILE, &descriptors) == 0);
    std::vector<tutti::Descriptor> strangers;
    const auto crowd = [&](uint16_t port) {
      const auto hello_with = [](const std::string& secret) {
        const TlsEnd end(TlsSession::Role::client, {JoinKey::of("", {.secret = secret}).key});
        end.tls->write({});
        return end.take();
      };
      const Bytes recorded = hello_with("ours");
      Bytes junk(recorded.begin(), recorded.begin() + 5);
      junk.resize(recorded.size(), std::byte{7});
      for (const Bytes& bytes : {Bytes(), Bytes(recorded.begin(), recorded.end() - 1), junk,
                                 hello_with("theirs"), recorded}) {
        for (int copy = 0; copy < 200; ++copy) strangers.push_back(call_host0(port, bytes));
      }
    };
    if (me.rank == 1) crowd(29500), me.settings["timeout"] = "4";
    RANK_OK(me.init());
    if (me.rank == 1) crowd(6000);
    me.meet("crowded");
    check(me, {.count = 1000});
    RANK_CHECK(me.rank == 1 || tcp_connections().size() <= 2 * 128 + 8, "{}",
               tcp_connections().size());
    me.meet("counted");
  });
}

TEST_CASE("a job on one host needs no working OpenSSL, even if a stranger sends it a TLS hello") {
  const Folder folder;
  folder.write("openssl.cnf",
               "openssl_conf = a\n[a]\nalg_section = b\n[b]\ndefault_properties = provider=none\n");
  const ReservedPort own;
  Job job({.settings = {{"transports", "tcp"}},
           .before_init =
               [&](Rank& me) {
                 setenv("OPENSSL_CONF", folder.path("openssl.cnf").c_str(), 1);
                 if (me.rank == 0) me.settings["ports"] = std::to_string(own.number());
               }},
          [&](Rank& me) {
            if (me.rank == 1) {
              const tutti::Descriptor socket = start_connecting(Address::loopback(own.number()));
              pollfd entry{socket.get(), POLLOUT, 0};
              RANK_CHECK(poll(&entry, 1, -1) == 1 &&
                         write_some(socket.get(), std::array{TlsSession::handshake_record}) == 1);
              entry.events = POLLIN;
              RANK_CHECK(poll(&entry, 1, -1) == 1);
            }
            check(me, {.count = 1000});
          });
  job.finish();
  CHECK_THAT(job.output(0), Catch::Contains("a connection was dropped: cannot set up TLS"));
}

TEST_CASE("no secret is in the log, in an error or in a trace") {
  const Folder folder;
  const std::string secret = "the user's own secret";
  Job job({.settings =
               {{"secret", secret}, {"log", "debug"}, {"survive", "1"}, {"trace", folder.path()}},
           .init = false},
          [](Rank& me) {
            std::array<char, TUTTI_TICKET_SIZE> ticket{};
            if (me.rank == 0) {
              RANK_OK(tutti_ticket_create(nullptr, ticket.data(), ticket.size()));
              me.signal("ticket", ticket.data());
            }
            me.settings.erase("address");
            me.settings["ticket"] = me.await("ticket") + ",damaged";
            RANK_FAILS(me.init(), TUTTI_INVALID_ARGUMENT, "ticket");
            fmt::print(stderr, "{}\n", tutti_last_error());
            me.settings["ticket"] = me.await("ticket");
            RANK_OK(me.init());
            pass_weights(me.comm, me.rank);
          });
  const std::string secret_of_ticket = job.await("ticket").substr(7, 32);
  job.finish();
  std::string written = job.output(0) + job.output(1);
  for (const auto& file : std::filesystem::directory_iterator(folder.path()))
    written += folder.read(file.path().filename());
  CHECK_THAT(written,
             Catch::Contains("is linked to") && Catch::Contains(std::string(private_label)));
  CHECK_THAT(written, !Catch::Contains(secret) && !Catch::Contains(secret_of_ticket));
}

}  // namespace
}  // namespace tutti::testing
