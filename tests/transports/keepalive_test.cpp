// TCP connections while a job is idle.
#include <linux/tcp.h>

#include <catch2/catch.hpp>
#include <thread>

#include "tests/support/hosts.hpp"
#include "tests/support/messages.hpp"
#include "tests/transports/own_sockets.hpp"

namespace tutti::testing {
namespace {

using namespace std::chrono_literals;

void use_both_links(const Rank& me) {
  check(me, {.count = 1000});
  Receive incoming(me, {1 - me.rank, 0, 1000});
  send(me, {1 - me.rank, 0, 1000});
  RANK_OK(incoming.finish());
}

// Zero if the socket has closed, as that of a request soon does.
uint32_t segments_received(int socket) {
  tcp_info info{};
  socklen_t length = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length);
  return info.tcpi_segs_in;
}

TEST_CASE("a TCP link is probed after a minute at the latest") {
  run({.settings = {{"transports", "tcp"}}}, [](Rank& me) {
    use_both_links(me);
    int probed = 0;
    for (const int socket : tcp_connections()) {
      const int seconds = option_of(socket, IPPROTO_TCP, TCP_KEEPIDLE);
      probed += option_of(socket, SOL_SOCKET, SO_KEEPALIVE) == 1 && seconds > 0 && seconds <= 60;
    }
    RANK_CHECK(probed >= 2, "{} connections", probed);
    me.meet("counted");
  });
}

TEST_CASE("idle links and lifelines are probed at the system's time, and outlast an outage") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  for (const int host : {0, 1}) {
    // By these, the system would drop a connection after 2 s with no answer.
    std::ignore = hosts.run(host,
                            "for name in time intvl probes; do "
                            "echo 1 >/proc/sys/net/ipv4/tcp_keepalive_$name; done");
  }
  const Settings settings{
      {"address", Hosts::ipv4(0) + ":29500"}, {"transports", "tcp"}, {"survive", "1"}};
  Job job({.settings = settings, .before_init = [&](Rank& me) { hosts.enter(me.rank); }},
          [](Rank& me) {
            use_both_links(me);
            me.meet("idle");
            std::this_thread::sleep_for(300ms);
            std::map<int, uint32_t> before;
            for (const int socket : tcp_connections()) before[socket] = segments_received(socket);
            RANK_CHECK(before.size() >= 3, "two links and a lifeline");
            for (const auto& [socket, count] : before) {
              while (segments_received(socket) == count) std::this_thread::sleep_for(10ms);
            }
            me.signal("probed");
            me.await("mended");
            use_both_links(me);
          });
  job.await("probed", 2);
  hosts.cut(1);
  std::this_thread::sleep_for(3s);
  hosts.mend(1);
  job.signal("mended");
  job.finish();
}

}  // namespace
}  // namespace tutti::testing
