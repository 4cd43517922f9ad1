// The choice of ports and GIDs, on made-up tables that stand in for real hardware.
#include "transports/verbs/ports.hpp"

#include <arpa/inet.h>

#include <catch2/catch.hpp>

namespace tutti::verbs {
namespace {

using enum Gid::Type;
using Catch::Contains;
using Names = std::vector<std::string>;

Port port_with(const std::string& device,
               const std::vector<std::pair<Gid::Type, const char*>>& table) {
  Port port{.device = device,
            .ethernet = table.front().first != infiniband,
            .mtu = 4096,
            .gigabits = 100};
  for (const auto& [type, address] : table) {
    Gid gid{.index = static_cast<uint8_t>(port.gids.size()), .type = type};
    REQUIRE(inet_pton(AF_INET6, address, gid.bytes.data()) == 1);
    port.gids.push_back(gid);
  }
  return port;
}

Port roce(const std::string& device) { return port_with(device, {{roce_v2, "::ffff:192.0.2.1"}}); }

// The two indexes, which both ends must agree on.
std::pair<int, int> matched(const Port& one, const Port& other,
                            const VerbsSettings& settings = {}) {
  const auto forth = match_gids(usable_gids(one, settings), usable_gids(other, settings));
  const auto back = match_gids(usable_gids(other, settings), usable_gids(one, settings));
  REQUIRE(forth.has_value() == back.has_value());
  if (!forth || !back) return {-1, -1};
  CHECK(std::pair(forth->first.index, forth->second.index) ==
        std::pair(back->second.index, back->first.index));
  return {forth->first.index, forth->second.index};
}

Names chosen(std::vector<Port> ports, const VerbsSettings& settings = {}) {
  choose_ports(ports, settings);
  Names names;
  for (const Port& port : chosen_ports(ports, settings)) names.push_back(port.name());
  return names;
}

TEST_CASE("a routable RoCE v2 GID is chosen for each rank, wherever it lies in the table") {
  const Port one = port_with("a", {{roce_v1, "fe80::1"},
                                   {roce_v2, "fe80::1"},
                                   {roce_v1, "::ffff:192.0.2.1"},
                                   {roce_v2, "::ffff:192.0.2.1"}});
  const Port other = port_with("b", {{roce_v1, "fe80::2"},
                                     {roce_v2, "fe80::2"},
                                     {roce_v1, "::"},
                                     {roce_v2, "::"},
                                     {roce_v2, "::ffff:169.254.0.2"},
                                     {roce_v1, "::ffff:192.0.2.2"},
                                     {roce_v2, "::ffff:192.0.2.2"}});
  CHECK(matched(one, other) == std::pair(3, 6));
  CHECK(matched(one, other, {.gid = 0}) == std::pair(0, 0));
  CHECK(matched(one, port_with("c", {{roce_v1, "fe80::3"}})) == std::pair(0, 0));
}

TEST_CASE("two GIDs are of one family, and in one subnet if they can be") {
  const Port many = port_with(
      "a",
      {{roce_v2, "2001:db8::1"}, {roce_v2, "::ffff:203.0.113.1"}, {roce_v2, "::ffff:192.0.2.1"}});
  const Port six = port_with("b", {{roce_v2, "fe80::2"}, {roce_v2, "2001:db8::2"}});
  CHECK(matched(many, six) == std::pair(0, 1));
  CHECK(matched(many, port_with("c", {{roce_v2, "::ffff:192.0.2.2"}})) == std::pair(2, 0));
  CHECK(matched(many, many) == std::pair(2, 2));
  CHECK(matched(six, roce("d")) == std::pair(-1, -1));
  CHECK(matched(six, port_with("e", {{infiniband, "fe80::5"}})) == std::pair(-1, -1));
}

TEST_CASE("the nearest of the best active ports are chosen, and the others say why not") {
  std::vector ports{roce("down"),
                    roce("far"),
                    roce("slow"),
                    port_with("bare", {{roce_v2, "::"}}),
                    port_with("local", {{roce_v2, "fe80::1"}}),
                    roce("one"),
                    roce("two")};
  ports[0].unused = "its state is \"down\"";
  ports[1].near = false;
  ports[2].gigabits = 25;
  CHECK(chosen(ports) == Names{"one:1", "two:1"});
  CHECK(chosen({ports[1]}) == Names{"far:1"});
  CHECK(chosen({roce("one"), port_with("ib", {{infiniband, "fe80::1"}})}) == Names{"ib:1"});
  CHECK(chosen(std::vector(6, roce("many"))).size() == max_rails);

  choose_ports(ports, {});
  const Names reasons{"down", "nearer", "faster", "no GID", "routable"};
  for (size_t index = 0; index < reasons.size(); ++index) {
    CHECK_THAT(describe({&ports[index], 1}, {}).at(0),
               Contains("not used: ") && Contains(reasons[index]));
  }
}

TEST_CASE("named ports are used in the order given, and a wrong name is an error") {
  std::vector ports{roce("mlx5_1"), roce("mlx5_10"), roce("mlx5_10")};
  ports[0].near = false;
  ports[2].number = 2;
  CHECK(chosen(ports, {.devices = {"MLX5_10:2", "mlx5_1", "mlx5_1:1"}}) ==
        Names{"mlx5_10:2", "mlx5_1:1"});
  CHECK_THROWS_WITH(chosen(ports, {.devices = {"mlx5_1", "mlx5"}}),
                    Contains("\"mlx5\"") && Contains("mlx5_10:2"));
  CHECK_THROWS_WITH(chosen({}), Contains("no RDMA device"));
}

}  // namespace
}  // namespace tutti::verbs
