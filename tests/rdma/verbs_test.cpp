// What is peculiar to verbs. These change the network, and so run only in the virtual machine.
#include <arpa/inet.h>
#include <fmt/format.h>
#include <linux/if_ether.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <netpacket/packet.h>

#include <array>
#include <catch2/catch.hpp>
#include <set>

#include "lib/control/transports.hpp"
#include "tests/rdma/counters.hpp"
#include "tests/support/messages.hpp"
#include "tests/transports/outputs.hpp"

namespace tutti::testing {
namespace {

using Catch::Contains;

void shell(const std::string& command) {
  REQUIRE(std::getenv("SOFTROCE_GUEST") != nullptr);
  REQUIRE(std::system(command.c_str()) == 0);
}

// While it lives, packets from rxe0 to rxe1 go to a hardware address that nobody has.
struct Cut {
  Cut() {
    shell("ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:01 dev veth0 nud permanent");
  }
  Cut(const Cut&) = delete;
  ~Cut() { CHECK(std::system("ip neighbour del 192.0.2.2 dev veth0") == 0); }
};

// Listens on the wire between the two devices.
class Tap {
 public:
  struct Seen {
    std::set<std::string> senders;
    std::set<int> traffic_classes;
    size_t longest = 0;
  };

  Tap() : socket_(socket(AF_PACKET, SOCK_DGRAM | SOCK_NONBLOCK, 0), "socket") {
    const sockaddr_ll wire{AF_PACKET, htons(ETH_P_ALL), static_cast<int>(if_nametoindex("veth0"))};
    REQUIRE(wire.sll_ifindex > 0);
    REQUIRE(bind(socket_.get(), reinterpret_cast<const sockaddr*>(&wire), sizeof wire) == 0);
  }

  // Of the packets that are RoCE v2 over IPv4.
  [[nodiscard]] Seen seen() const {
    Seen seen;
    struct {
      iphdr ip;
      udphdr udp;
    } packet{};
    while (recv(socket_.get(), &packet, sizeof packet, 0) > 0) {
      if (packet.ip.version != 4 || packet.ip.protocol != IPPROTO_UDP ||
          ntohs(packet.udp.dest) != 4791)
        continue;
      seen.senders.insert(inet_ntoa({packet.ip.saddr}));
      seen.traffic_classes.insert(packet.ip.tos);
      seen.longest = std::max<size_t>(seen.longest, ntohs(packet.udp.len));
    }
    return seen;
  }

 private:
  testing::Descriptor socket_;
};

void pass(const Rank& me, size_t size, Memory memory = Memory::heap) {
  const Message message{1 - me.rank, 0, size, 1, memory};
  me.rank == 0 ? send(me, message) : receive(me, message);
}

void reduce_a_little(Rank& me) { check(me, {.count = 5000}); }

TEST_CASE("with no settings, large messages are striped over both devices", "[.verbs]") {
  const std::array before{packets_received(0).value(), packets_received(1).value()};
  run({.settings = {{"transports", "verbs"}}}, [](Rank& me) { pass(me, 2 * mebi); });
  for (const int device : {0, 1}) {
    CHECK(packets_received(device).value() - before.at(device) >= mebi / packet_bytes);
  }
}

TEST_CASE("a rank with two devices reaches one with a single device", "[.verbs]") {
  run({.settings = {{"transports", "verbs"}},
       .before_init =
           [](Rank& me) { me.settings["verbs_devices"] = me.rank == 0 ? "RXE1:1, rxe0" : "rxe0"; }},
      [](Rank& me) { check(me, {.count = 200'000}); });
}

TEST_CASE("large messages need no staging, and only lasting buffers stay pinned", "[.verbs]") {
  run(on_both_devices("verbs", 2, {{"verbs_pin", "1"}}), [](Rank& me) {
    pass(me, 8);
    const size_t at_rest = pinned_bytes();
    pass(me, mebi);
    RANK_CHECK(pinned_bytes() == at_rest, "{} bytes, not {}", at_rest, pinned_bytes());

    void* memory = nullptr;
    const auto pass_twice = [&] {
      for (int round = 0; round < 2; ++round) {
        RANK_OK(me.rank == 0
                    ? tutti_send(me.comm, memory, mebi / 4, TUTTI_UINT8, 1, 0, nullptr, nullptr)
                    : tutti_recv(me.comm, memory, mebi / 4, TUTTI_UINT8, 0, 0, nullptr, nullptr));
        RANK_CHECK((pinned_bytes() - at_rest) / mebi == 1);
      }
    };
    RANK_OK(tutti_mem_alloc(mebi, &memory));
    pass_twice();
    RANK_OK(tutti_mem_free(memory));
    RANK_CHECK(pinned_bytes() == at_rest);

    const Buffer own(mebi);
    RANK_OK(tutti_mem_register(memory = own.data(), mebi, TUTTI_MEMORY_HOST));
    pass_twice();
    RANK_OK(tutti_mem_deregister(memory));
    RANK_CHECK(pinned_bytes() == at_rest);
    RANK_OK(me.destroy());
    RANK_CHECK(pinned_bytes() == 0);
  });
}

TEST_CASE("ordinary buffers are staged where pinning them would cost more", "[.verbs]") {
  run(on_both_devices("verbs"), [](Rank& me) {
    pass(me, 8);
    const size_t at_rest = pinned_bytes();
    pass(me, mebi);
    RANK_CHECK(pinned_bytes() > at_rest);
  });
}

TEST_CASE("a low limit on locked memory is named, with the need", "[.verbs]") {
  run(with_locked_memory_limit("verbs", 64 << 10), [](Rank& me) {
    RANK_FAILS(barrier(me), TUTTI_SYSTEM_ERROR, "64 KiB (ulimit -l)",
               "each link needs about 256 KiB");
  });
}

TEST_CASE("the need that is named is enough, even for a lasting buffer beyond it", "[.verbs]") {
  run(with_locked_memory_limit("verbs", (256 + 2048) << 10), [](Rank& me) {
    check(me, {.count = 3 * mebi / sizeof(float)},
          {.in_place = true, .in = Memory::mapped, .out = Memory::mapped});
  });
}

TEST_CASE("the MTU and the traffic class reach the wire", "[.verbs]") {
  const Tap tap;
  run(on_both_devices(
          "verbs", 2,
          {{"verbs_mtu", "1024"}, {"verbs_traffic_class", "104"}, {"verbs_service_level", "3"}}),
      reduce_a_little);
  const Tap::Seen seen = tap.seen();
  CHECK(seen.traffic_classes == std::set{104});
  CHECK(seen.longest / 128 == 1024 / 128);
}

TEST_CASE("a device or a GID that does not exist is named", "[.verbs]") {
  run({.settings = {{"transports", "verbs"}, {"verbs_devices", "mlx5_0"}}, .init = false},
      [](Rank& me) { RANK_FAILS(me.init(), TUTTI_UNSUPPORTED, "\"mlx5_0\"", "rxe0:1", "rxe1:1"); });
  run({.settings = {{"transports", "verbs"}, {"verbs_gid", "9"}}, .init = false},
      [](Rank& me) { RANK_FAILS(me.init(), TUTTI_UNSUPPORTED, "rxe0:1: it has no GID 9"); });
}

TEST_CASE("a path that loses its packets is given up for tcp", "[.verbs]") {
  const Cut cut;
  Job job(on_both_devices("verbs,tcp", 2, {{"silence", "4"}}), reduce_a_little);
  job.finish();
  for (const int rank : {0, 1}) {
    CHECK(transport_used(job, rank, 1 - rank) == "tcp");
    REQUIRE(lines_with(job, rank, "warn").size() == 1);
    CHECK_THAT(lines_with(job, rank, "warn")[0], Contains("a test message did not pass"));
  }
}

// The kernel's ibv_modify_qp gives up after a second in which no ARP request is answered.
TEST_CASE("a connection that times out is tried again", "[.verbs]") {
  shell("echo 8 >/proc/sys/net/ipv4/conf/all/arp_ignore && ip neighbour flush all");
  Job job(on_both_devices("verbs"), [](Rank& me) {
    me.signal("started");
    pass(me, 8);
  });
  job.await("started", 2);
  shell("sleep 2 && echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore");
  job.finish();
}

TEST_CASE("a device's GIDs are known to be another network namespace's", "[.verbs]") {
  run({.size = 1, .init = false}, [](Rank&) {
    Config config;
    config.set("transports", "verbs");
    RANK_CHECK(unshare(CLONE_NEWNET) == 0);
    const auto reports = survey_transports(tutti::Settings::resolve(&config));
    const std::string listing = fmt::format("{}", fmt::join(reports.front().details, "\n"));
    RANK_CHECK(contains(listing, "192.0.2.1): a last resort, since it is another network"), "{}",
               listing);
  });
}

TEST_CASE("a failed completion names the peer and the path", "[.verbs]") {
  Job job(on_both_devices("verbs", 2, patient + Settings{{"verbs_timeout", "16"}}), [](Rank& me) {
    pass(me, 8);
    me.signal("linked");
    me.await("cut");
    if (me.rank == 0) {
      RANK_BLAMES(Send(me, {1, 0, mebi}).finish(), 1, "rxe0:1", "192.0.2.2",
                  "retry counter exceeded");
    } else {
      RANK_BLAMES(Receive(me, {0, 0, mebi}).finish(), 0);
    }
  });
  job.await("linked", 2);
  const Cut cut;
  job.signal("cut");
  job.finish();
}

// Soft-RoCE has no RoCE v1, so tables with such entries are in ports_test.cpp.
TEST_CASE("each rank finds its routable GID among link-local and empty entries", "[.verbs]") {
  shell(
      "set -e; gids=/sys/class/infiniband/rxe0/ports/1/gids\n"
      "await() { for n in $(seq 200); do grep -q $2$ $gids/$1 && return; sleep 0.05; done; false; "
      "}\n"
      "ip address del 192.0.2.1/24 dev veth0; await 1 0000:0000\n"
      "ip address add 203.0.113.1/24 dev veth0; await 1 cb00:7101\n"
      "ip address add 169.254.7.1/24 dev veth0; await 2 a9fe:0701\n"
      "ip address add 192.0.2.1/24 dev veth0; await 3 c000:0201\n"
      "ip address del 203.0.113.1/24 dev veth0; await 1 0000:0000\n");
  const Tap tap;
  run(on_both_devices("verbs"), [](Rank& me) {
    reduce_a_little(me);
    Config config;
    config.set("transports", "verbs");
    config.set("verbs_devices", "rxe0");
    std::string listing;
    const auto reports = survey_transports(tutti::Settings::resolve(&config));
    for (const std::string& line : reports.front().details) listing += line + "\n";
    for (const char* line :
         {"rxe0:1 (RoCE, ", "GID 2 (RoCE v2, 169.254.7.1): a last resort",
          "GID 3 (RoCE v2, 192.0.2.1): preferred", "not used: verbs_devices leaves it out"}) {
      RANK_CHECK(contains(listing, line), "{}", listing);
    }
  });
  CHECK(tap.seen().senders == std::set<std::string>{"192.0.2.1", "192.0.2.2"});
}

}  // namespace
}  // namespace tutti::testing
