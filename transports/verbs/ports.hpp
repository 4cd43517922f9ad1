// Which RDMA ports a rank uses, and by which GIDs two ports address each other. These choices are
// pure functions of what the devices report, so they can be tested for hardware that is not there.
#pragma once

#include <tutti/module.hpp>

#include <array>

namespace tutti::verbs {

inline constexpr size_t max_rails = 4;
// How many of its GIDs a port offers to a peer.
inline constexpr size_t max_gids = 4;

// The settings whose keys start with verbs_.
struct VerbsSettings {
  static VerbsSettings from(const ModuleContext& context);

  std::vector<std::string> devices;
  std::optional<int> gid;
  std::optional<int> mtu;
  int traffic_class = 0;
  int service_level = 0;
  bool pin = true;
};

struct Gid {
  enum class Type : uint8_t { infiniband, roce_v1, roce_v2 };

  std::array<uint8_t, 16> bytes{};
  uint8_t index = 0;
  Type type = Type::infiniband;
};

struct Port {
  std::string device;
  uint8_t number = 1;
  bool ethernet = false;
  bool needs_global_route = false;
  uint16_t lid = 0;
  int mtu = 0;
  double gigabits = 0;
  uint32_t max_message = 0;
  bool near = true;       // It is attached to a NUMA node on which this process may run.
  std::vector<Gid> gids;  // An entry that is all zeros is empty.
  std::string unused;     // Why the port is not used, or empty.

  [[nodiscard]] std::string name() const { return device + ":" + std::to_string(number); }
};

// Sets `unused` in each port that is not to be used, unless it is set already.
void choose_ports(std::span<Port> ports, const VerbsSettings& settings);
// The ports that were chosen. Throws why there are none, or if a device in the settings is not
// among them.
std::vector<Port> chosen_ports(std::span<const Port> ports, const VerbsSettings& settings);

// Best first.
std::vector<Gid> usable_gids(const Port& port, const VerbsSettings& settings);
// A GID of this end's and one of the peer's, of the same type and address family, if there are any.
// Both ends arrive at the same two.
std::optional<std::pair<Gid, Gid>> match_gids(std::span<const Gid> mine,
                                              std::span<const Gid> theirs);

// Such as "GID 1 (RoCE v2, 192.0.2.1)".
std::string describe(const Gid& gid);
// A line for each port and for each of its GIDs.
std::vector<std::string> describe(std::span<const Port> ports, const VerbsSettings& settings);

}  // namespace tutti::verbs
