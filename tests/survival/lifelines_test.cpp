// What the close of a lifeline proves, with the test as the peer.
#include "lib/membership/lifelines.hpp"

#include <catch2/catch.hpp>
#include <future>

namespace tutti {
namespace {

class Bystander final : public Handler {
  [[nodiscard]] const Roster& roster() const override { return roster_; }
  void serve(const Request& /*request*/, Incoming /*incoming*/) override {}
  void on_error(const Failure& /*error*/) override { std::abort(); }

  Roster roster_;
};

// The peer writes its record, if it has one, and closes. Empty if that did not count as a death.
std::optional<DeathRecord> death_after(bool is_late, std::optional<DeathRecord> record) {
  std::array numbers{-1, -1};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, numbers.data()) == 0);
  ByteStream own(Descriptor([&] { return numbers[0]; }));
  if (ByteStream peer(Descriptor([&] { return numbers[1]; })); record) peer.write(encode(*record));

  Service service({});
  const auto handler = std::make_shared<Bystander>();
  service.open(handler);
  std::promise<std::optional<DeathRecord>> outcome;
  Lifelines lifelines(
      service, *handler, [&](MemberId, const DeathRecord& death) { outcome.set_value(death); },
      [&] { outcome.set_value(std::nullopt); });
  service.post(*handler, [&] { lifelines.hold({1}, std::move(own), is_late); });
  const std::optional<DeathRecord> death = outcome.get_future().get();
  service.close(*handler);
  return death;
}

TEST_CASE("a late lifeline proves a death only if the peer's record came before the close") {
  CHECK(death_after(false, std::nullopt).has_value());
  CHECK_FALSE(death_after(true, std::nullopt).has_value());
  CHECK(death_after(true, DeathRecord{.contested = 3}).value_or(DeathRecord()).contested == 3);
}

}  // namespace
}  // namespace tutti
