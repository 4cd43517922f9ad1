// When a module is loaded, and what goes on while one of its links is being joined.
#include <sys/socket.h>

#include <catch2/catch.hpp>
#include <fstream>
#include <latch>
#include <list>

#include "lib/control/module_handshake.hpp"
#include "lib/modules/loader.hpp"
#include "tests/failures/faults.hpp"
#include "tests/support/hosts.hpp"

namespace tutti::testing {
namespace {

bool has_loaded(std::string_view library) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (contains(line, library)) return true;
  }
  return false;
}

// This also runs in the virtual machine, which has devices. It needs a process of its own, since
// other tests load modules before they fork.
TEST_CASE("a job on one host loads no module that comes after shm", "[loading]") {
  const Settings settings = GENERATE(Settings{}, Settings{{"transports", "shm,ucx,verbs,tcp"}});
  run({.settings = settings, .threads = !settings.empty()}, [](Rank& me) {
    RANK_OK(barrier(me));
    for (const char* library : {"/verbs.so", "libibverbs", "/ucx.so", "libucp", "/cuda_ipc.so"}) {
      RANK_CHECK(!has_loaded(library), "{}", library);
    }
  });
}

TEST_CASE("a job on two hosts loads a module at init, unless the host lacks its hardware") {
  if (sanitized || !Hosts::available()) return;
  const Hosts hosts(2);
  run({.settings = {{"address", Hosts::ipv4(0) + ":29500"}, {"transports", "shm,tcp,verbs,ucx"}},
       .before_init = [&](Rank& me) { hosts.enter(me.rank); }},
      [](Rank&) {
        RANK_CHECK(has_loaded("/ucx.so") == is_installed("ucx"));
        RANK_CHECK(!has_loaded("/verbs.so") || access("/dev/infiniband", F_OK) == 0);
      });
}

// Its join blocks until the test opens the gate, and then fails.
class BlockingLink final : public TransportLink {
 public:
  BlockingLink(std::latch& gate, std::latch& destroyed)
      : TransportLink({std::array{-1}}), gate_(gate), destroyed_(destroyed) {}
  ~BlockingLink() override { destroyed_.count_down(); }

  bool join(std::string_view /*peer_address*/) override {
    gate_.wait();
    throw std::runtime_error("no route");
  }
  bool has_room(size_t /*size*/) override { return false; }
  std::byte* reserve(size_t /*size*/) override { return nullptr; }
  const std::byte* send(uint64_t, std::span<const std::byte>, Lending) override { return nullptr; }
  void flush() override {}
  const tutti::Message* peek() override { return nullptr; }
  bool release() override { return true; }
  void arm(bool /*receiving*/, std::vector<pollfd>& /*entries*/) override {}
  void disarm(bool /*fired*/) override {}

 private:
  std::latch& gate_;
  std::latch& destroyed_;
};

TEST_CASE("a join that blocks does not block the handshake's thread, even past its timeout") {
  const bool is_abandoned = GENERATE(false, true);
  run({.size = 1, .init = false}, [&](Rank&) {
    static std::latch gate(1);
    static std::latch destroyed(2);
    std::array<int, 2> numbers{};
    RANK_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, numbers.data()) == 0);
    std::array<ByteStream, 2> sockets;
    std::list<ModuleHandshake> ends;
    for (const size_t end : {0, 1}) {
      sockets[end] = tutti::Descriptor([&] { return numbers[end]; });
      ends.emplace_back(
          sockets[end], [] { return std::make_unique<BlockingLink>(gate, destroyed); }, 1,
          "an end");
    }
    for (int seconds = 0; seconds < 10; ++seconds) {
      for (ModuleHandshake& end : ends) RANK_CHECK(!end.advance(seconds));
    }

    if (is_abandoned) ends.clear();
    gate.count_down();
    while (!ends.empty()) {
      std::array entries{ends.front().entry(), ends.back().entry()};
      RANK_CHECK(poll(entries.data(), entries.size(), -1) > 0);
      ends.remove_if([](ModuleHandshake& end) {
        if (!end.advance(10)) return false;
        RANK_CHECK(end.problem() == "an end: no route", "{}", end.problem());
        return true;
      });
    }
    destroyed.wait();
  });
}

TEST_CASE("a wrong value of a verbs setting is refused at once") {
  using Case = std::array<const char*, 3>;
  const Case wrong =
      GENERATE(Case{"verbs_pkey", "0x", "0x8001"}, Case{"verbs_pkey", "7fff", "0x8001"},
               Case{"verbs_pkey", "0x10000", "0x8001"}, Case{"verbs_timeout", "32", "31"},
               Case{"verbs_retries", "8", "to 7"}, Case{"verbs_pin", "2", "auto"});
  run({.size = 1, .init = false}, [&](Rank&) {
    const ConfigPointer config = make_config({{"verbs_pkey", " 0X8001 "}, {"verbs_pin", "On"}});
    RANK_FAILS(tutti_config_set(config.get(), wrong[0], wrong[1]), TUTTI_INVALID_ARGUMENT, wrong[0],
               wrong[2]);
  });
}

}  // namespace
}  // namespace tutti::testing
