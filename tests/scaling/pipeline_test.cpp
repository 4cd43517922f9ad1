// How much a rank has on its way before any peer has answered, and the backlog that holds it.
#include <catch2/catch.hpp>

#include "lib/host/host_executor.hpp"
#include "transports/backlog.hpp"

namespace tutti {
namespace {

// Takes as many messages as it has `room` for, and never brings one.
class OneWayLink final : public Link {
 public:
  bool has_room(size_t /*size*/) override { return room > 0; }
  std::byte* reserve(size_t /*size*/) override { return slot_.data(); }
  const std::byte* send(uint64_t /*signature*/, std::span<const std::byte> bytes,
                        Lending /*lending*/) override {
    --room;
    taken.emplace_back(bytes.begin(), bytes.end());
    return bytes.data();
  }
  void flush() override {}
  const Message* peek() override { return nullptr; }
  bool release() override { return true; }
  // The peer makes room at the worst moment, when it can no longer be announced.
  void arm(bool /*receiving*/, std::vector<pollfd>& entries) override {
    room += std::exchange(room_at_arming, 0);
    entries.push_back({});
  }
  void disarm(bool /*fired*/) override {}

  int room = link_depth;
  int room_at_arming = 0;
  std::vector<std::vector<std::byte>> taken;

 private:
  std::vector<std::byte> slot_ = std::vector<std::byte>(max_message_bytes);
};

struct OneWayLinks final : PeerLinks {
  explicit OneWayLinks(int size) : links(size) {
    for (OneWayLink& link : links) link.room = INT32_MAX;
  }
  Link* operator[](LinkId id) const override { return &links[id.peer]; }
  [[nodiscard]] int peer_of(const Link& /*link*/) const override { return 0; }
  void request(LinkId /*id*/) override {}
  bool collect() override { return false; }

  mutable std::vector<OneWayLink> links;
};

TEST_CASE("a rank sends a whole group of tiles before it waits for any") {
  constexpr int size = 4;
  Settings settings;
  settings.algorithm = GENERATE("one_shot", "two_shot", "ring", "butterfly", "doubling", "binomial",
                                "double_tree", "leaders", "lanes");
  std::vector<std::byte> buffer(64 << 20);
  const Operation operation{
      {.collective = Collective::allreduce, .count = buffer.size()}, buffer.data(), buffer.data()};
  const auto messages_before_waiting = [&](int depth) {
    const Cluster cluster{.sites = {{0}, {1}, {2}, {3}}, .depth = depth};
    OneWayLinks links(size);
    HostExecutor executor(links, {cluster, {0, 1, 2, 3}, size - 1, size}, settings, 0);
    executor.start(operation, 0, {});
    CHECK(!executor.advance(nullptr));
    size_t messages = 0;
    for (const OneWayLink& link : links.links) messages += link.taken.size();
    return messages;
  };
  CAPTURE(settings.algorithm);
  const size_t on_short_links = messages_before_waiting(1);
  CHECK(on_short_links > 0);
  CHECK(messages_before_waiting(8) == 8 * on_short_links);
}

TEST_CASE("a backlog keeps copies and their order, and is armed only when its link is full") {
  auto owned = std::make_unique<OneWayLink>();
  OneWayLink& inner = *owned;
  const std::unique_ptr<Link> link = with_backlog(std::move(owned), 6);
  std::vector<std::vector<std::byte>> sent;
  for (std::vector<std::byte> bytes; link->has_room(sent.size());) {
    bytes.assign(sent.size(), std::byte(sent.size()));
    link->send(0, bytes, Lending::copy);
    sent.push_back(bytes);
  }
  CHECK(sent.size() == link_depth + 6);
  CHECK(link->busy());

  inner.room_at_arming = 2;
  std::vector<pollfd> entries(1);
  link->arm(false, entries);
  CHECK(inner.room == 0);
  CHECK(entries.size() == 2);
  link->disarm(false);
  CHECK(!link->delivered());

  inner.room = 4;
  link->flush();
  CHECK(!link->busy());
  CHECK(inner.taken == sent);
}

}  // namespace
}  // namespace tutti
