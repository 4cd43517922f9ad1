// The choices of port, GID, key, route, retry and pinning, on made-up tables that stand in for real
// hardware.
#include "transports/verbs/ports.hpp"

#include <arpa/inet.h>

#include <catch2/catch.hpp>

#include "transports/verbs/pin_cost.hpp"
#include "transports/verbs/route.hpp"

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
            .gigabits = 100,
            .pkeys = {0xffff}};
  for (const auto& [type, address] : table) {
    Gid gid{.index = static_cast<uint8_t>(port.gids.size()), .type = type};
    REQUIRE(inet_pton(AF_INET6, address, gid.bytes.data()) == 1);
    port.gids.push_back(gid);
  }
  return port;
}

Port roce(const std::string& device) { return port_with(device, {{roce_v2, "::ffff:192.0.2.1"}}); }

Port infiniband_port(const std::string& device) {
  return port_with(device, {{infiniband, "fe80::1"}});
}

VerbsSettings parsed(std::map<std::string, std::string> texts) {
  return VerbsSettings::from({.settings = std::move(texts)});
}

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

TEST_CASE("verbs_devices takes NCCL's ^ and =, and patterns") {
  std::vector ports{roce("a"), roce("b"), roce("c"), roce("slow")};
  ports[3].gigabits = 25;
  const auto [text, names] =
      GENERATE(table<const char*, Names>({{"=slow,a", {"slow:1", "a:1"}},
                                          {"^a", {"b:1", "c:1"}},
                                          {"^=a,b:1,absent", {"c:1"}},
                                          {"^a,b,c", {"slow:1"}},
                                          {"s*:*,[ab]:[1]", {"slow:1", "a:1", "b:1"}},
                                          {"absent*,c", {"c:1"}},
                                          {"^?", {"slow:1"}}}));
  CHECK(chosen(ports, parsed({{"verbs_devices", text}})) == names);
}

TEST_CASE("the faster fabric is chosen, and never a port that only manages switches") {
  const auto [infiniband_rate, is_bridge, roce_rate, name] =
      GENERATE(table<double, bool, double, const char*>({{400, false, 400, "ib:1"},
                                                         {200, false, 100, "ib:1"},
                                                         {100, false, 400, "roce:1"},
                                                         {100, true, 100, "roce:1"},
                                                         {100, true, 25, "roce:1"}}));
  std::vector ports{infiniband_port("ib"), roce("roce")};
  ports[0].gigabits = infiniband_rate;
  ports[0].is_for_management = is_bridge;
  ports[0].near = false;
  ports[1].gigabits = roce_rate;
  CHECK(chosen(ports) == Names{name});
  CHECK(chosen(ports, {.devices = {"ib"}}) == Names{"ib:1"});
  if (is_bridge) CHECK_THROWS_WITH(chosen({ports[0]}), Contains("only manages switches"));
}

TEST_CASE("a management device is known by its netlink type or its VPD") {
  using namespace std::string_literals;
  // An attribute is its length, its type and its value, padded to four bytes.
  const std::string name = "\x09\0\x02\0smi0\0\0\0\0"s;
  const auto [attributes, vpd, expected] = GENERATE_COPY(
      table<std::string, std::string, bool>({{name, "", false},
                                             {name + "\x05\0\x63\0\x01\0\0\0"s, "", true},
                                             {name + "\x05\0\x63\0\x02\0\0\0"s, "", false},
                                             {name + "\x05\0\x62\0\x01\0\0\0"s, "", false},
                                             {"\0\0\0\0\0\0\0\0"s, "", false},
                                             {"\xff\0\x02\0a"s, "", false},
                                             {"", "\x82\0VA MLX:MN=MLNX:SMDL=SW_MNG"s, true},
                                             {"", "\x82\0VA MLX:MN=MLNX:MODL=CX755106A"s, false}}));
  CHECK(is_for_management(attributes, vpd) == expected);
}

TEST_CASE("all the chosen ports are in even groups of up to four") {
  const auto [count, expected] = GENERATE(table<int, const char*>(
      {{1, "a|"}, {4, "abcd|"}, {5, "abc|de|"}, {8, "abcd|efgh|"}, {9, "abc|def|ghi|"}}));
  std::vector<Port> ports;
  VerbsSettings settings;
  for (int index = 0; index < count; ++index) ports.push_back(roce({char('a' + index)}));
  if (GENERATE(false, true)) {
    for (const Port& port : ports) settings.devices.push_back(port.device);
  }
  choose_ports(ports, settings);
  std::string groups;
  for (const std::vector<Port>& group : port_groups(chosen_ports(ports, settings))) {
    for (const Port& port : group) groups += port.device;
    groups += "|";
  }
  CHECK(groups == expected);
}

TEST_CASE("the partition key is the first with full membership, or the one that is named") {
  using Keys = std::vector<uint16_t>;
  const auto [keys, setting, index] =
      GENERATE(table<Keys, std::string, int>({{{0xffff, 0x8001}, "", 0},
                                              {{0x7fff, 0, 0x800b, 0x800c}, "", 2},
                                              {{0, 0x8000, 0x0005, 0x7fff}, "", 2},
                                              {{0, 0x8000}, "", -1},
                                              {{0xffff, 0x0001}, "1", 1},
                                              {{0xffff, 0}, "1", -1},
                                              {{0xffff}, "9", -1},
                                              {{0xffff, 0x0010, 0x8010}, "0x10", 2},
                                              {{0xffff, 0x0010}, "0x8010", 1},
                                              {{0xffff}, "0x8010", -1}}));
  const VerbsSettings settings =
      setting.empty() ? VerbsSettings{} : parsed({{"verbs_pkey", setting}});
  Port port = infiniband_port("ib");
  port.pkeys = keys;
  if (index >= 0) CHECK(choose_pkey(port, settings) == PartitionKey{uint16_t(index), keys[index]});
  if (index < 0) CHECK_THROWS_WITH(chosen({port}, settings), Contains("partition"));
  CHECK(choose_pkey(roce("roce"), settings) == PartitionKey{0, 0xffff});
}

TEST_CASE("a GID is this namespace's if its interface here has its address") {
  const std::vector<InterfaceAddress> here{
      {2, {192, 0, 2, 1}},
      {2, {0xa0, 0x88, 0xc2, 0x3b, 0x50, 0x6a}},
      {3, {0x20, 0x01, 0x0d, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}}};
  const auto [type, address, interface, expected] =
      GENERATE(table<Gid::Type, const char*, unsigned, bool>(
          {{roce_v2, "::ffff:192.0.2.1", 2, false},
           {roce_v2, "::ffff:192.0.2.1", 7, true},
           {roce_v2, "::ffff:192.0.2.9", 2, true},
           {roce_v2, "2001:db8::1", 3, false},
           {roce_v1, "fe80::a288:c2ff:fe3b:506a", 2, false},
           {roce_v1, "fe80::a288:c2ff:fe3b:506b", 2, true},
           {infiniband, "fe80::1", 0, false}}));
  CHECK(is_foreign(port_with("a", {{type, address}}).gids[0], interface, here) == expected);
}

TEST_CASE("another namespace's GID is used only if there is no other, or it is named") {
  Port shared = roce("shared");
  Port other = roce("other");
  other.gids[0].is_foreign = true;
  other.gigabits = 400;
  shared.gids.assign(max_gids + 1, other.gids[0]);
  shared.gids.back() = port_with("", {{roce_v2, "::ffff:192.0.2.77"}}).gids[0];
  for (size_t index = 0; index <= max_gids; ++index) shared.gids[index].index = index;
  CHECK(matched(shared, roce("peer")) == std::pair(4, 0));
  CHECK(matched(shared, roce("peer"), {.gid = 0}) == std::pair(0, 0));
  CHECK(chosen({other, shared}) == Names{"shared:1"});
  CHECK(chosen({other}) == Names{"other:1"});
  CHECK_THAT(describe({&shared, 1}, {}).at(1), Contains("another network namespace's"));
}

RailAddress address_of(const Port& port, uint16_t lid, uint16_t pkey = 0xffff) {
  const std::vector<Gid> gids = usable_gids(port, {});
  RailAddress address{.lid = lid,
                      .pkey = pkey,
                      .needs_global_route = port.ethernet,
                      .gid_count = static_cast<uint8_t>(gids.size())};
  std::ranges::copy(gids, address.gids.begin());
  return address;
}

TEST_CASE("InfiniBand packets go to the peer's LID, or between subnets to its FLID") {
  const auto [mine, theirs, lid, is_global] = GENERATE(table<const char*, const char*, int, bool>(
      {{"::", "::", 2, false},
       {"fec0:0:0:1::1", "fec0:0:0:2::2", 2, true},
       {"fec0:0:10:1::1", "fec0:0:11:1::2", 2, false},
       {"fec0:0:10:1::1", "fec0:0:20:2::2", 0x20, true}}));
  const auto port = [](const char* second) {
    return port_with("ib", {{infiniband, "fe80::1"}, {infiniband, second}});
  };
  const RailRoute route =
      choose_route("ib", address_of(port(mine), 1), address_of(port(theirs), 2));
  CHECK(route.lid == lid);
  CHECK(route.is_global == is_global);
  CHECK(choose_route("a", address_of(roce("a"), 0), address_of(roce("b"), 0)).is_global);

  const Port both =
      port_with("ib", {{infiniband, "fec0:0:0:1::1"}, {infiniband, "fec0:0:10:1::1"}});
  CHECK(usable_gids(both, {}).at(0).index == 1);
}

TEST_CASE("two ports need one partition, with a full member") {
  const auto [mine, theirs, works] =
      GENERATE(table<uint16_t, uint16_t, bool>({{0x8001, 0x8001, true},
                                                {0x8001, 0x0001, true},
                                                {0x7fff, 0x7fff, false},
                                                {0x8001, 0x8002, false}}));
  const RailAddress one = address_of(infiniband_port("ib"), 1, mine);
  const RailAddress other = address_of(infiniband_port("ib"), 2, theirs);
  if (works) CHECK(choose_route("ib", one, other).lid == 2);
  if (!works) CHECK_THROWS_WITH(choose_route("ib", one, other), Contains("verbs_pkey"));
}

TEST_CASE("connections and packets are tried again as often as in NCCL") {
  CHECK(should_retry_connect(ETIMEDOUT, 33, {}));
  CHECK_FALSE(should_retry_connect(ETIMEDOUT, 34, {}));
  CHECK_FALSE(should_retry_connect(ENETUNREACH, 0, {}));
  CHECK_FALSE(should_retry_connect(ETIMEDOUT, 2, parsed({{"verbs_connect_retries", "2"}})));

  constexpr uint32_t mellanox = 0x2c9;
  constexpr uint32_t soft_roce = 0xff'ffff;
  const auto seconds = [](uint32_t vendor, const VerbsSettings& settings) {
    return std::lround(std::ldexp(4.096e-6, settings.timeout) *
                       (1 + retry_count(vendor, settings)));
  };
  CHECK(seconds(mellanox, {}) == 34);
  CHECK(seconds(soft_roce, {}) == 30);
  CHECK(seconds(mellanox, parsed({{"verbs_timeout", "18"}, {"verbs_retries", "2"}})) == 3);
}

TEST_CASE("only what the device has granted goes inline") {
  const auto [size, granted, expected] = GENERATE(table<size_t, size_t, bool>(
      {{220, 220, true}, {32, 32, true}, {33, 32, false}, {16, 0, false}, {0, 0, false}}));
  CHECK(goes_inline(size, granted) == expected);
}

TEST_CASE("a message is pinned only if that costs less than a copy, or the setting says so") {
  const auto [kibibytes, rails, setting, expected] =
      GENERATE(table<size_t, size_t, const char*, bool>({{64, 1, "auto", false},
                                                         {192, 1, "auto", false},
                                                         {256, 1, "auto", true},
                                                         {256, 2, "auto", false},
                                                         {256, 4, "auto", false},
                                                         {64, 4, "1", true},
                                                         {63, 1, "1", false},
                                                         {256, 1, "0", false}}));
  CHECK(should_pin(kibibytes << 10, rails, parsed({{"verbs_pin", setting}}).pin) == expected);
}

}  // namespace
}  // namespace tutti::verbs
