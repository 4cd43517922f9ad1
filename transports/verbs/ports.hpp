// Which RDMA ports a rank uses, and with which GIDs and partition keys. These choices are pure
// functions of what the devices report, so they can be tested for hardware that is not there.
#pragma once

#include <tutti/module.hpp>

#include <array>

namespace tutti::verbs {

// How many ports one link uses.
inline constexpr size_t max_rails = 4;
// How many of its GIDs a port offers to a peer.
inline constexpr size_t max_gids = 4;
// The top bit of a partition key. The other 15 name the partition.
inline constexpr uint16_t full_member = 0x8000;

// The settings whose keys start with verbs_.
struct VerbsSettings {
  static VerbsSettings from(const ModuleContext& context);

  std::vector<std::string> devices;
  bool excludes_devices = false;
  std::optional<int> gid;
  std::optional<int> pkey_index;
  std::optional<int> partition;
  std::optional<int> mtu;
  int traffic_class = 0;
  int service_level = 0;
  // As in NCCL: a packet is sent 8 times, 4.096 µs × 2^20 apart, which takes 34 s.
  int timeout = 20;
  int retries = 7;
  int connect_retries = 34;
  std::optional<bool> pin;
};

struct Gid {
  enum class Type : uint8_t { infiniband, roce_v1, roce_v2 };

  std::array<uint8_t, 16> bytes{};
  uint8_t index = 0;
  Type type = Type::infiniband;
  bool is_foreign = false;  // It belongs to another network namespace.
};

struct InterfaceAddress {
  unsigned interface = 0;
  std::vector<uint8_t> bytes;  // An IPv4, MAC or IPv6 address.
};

struct PartitionKey {
  uint16_t index = 0;
  uint16_t value = 0;

  bool operator==(const PartitionKey&) const = default;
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
  bool near = true;  // It is attached to a NUMA node on which this process may run.
  bool is_for_management = false;
  std::vector<uint16_t> pkeys;  // InfiniBand's table of partition keys.
  std::vector<Gid> gids;        // An entry that is all zeros is empty.
  std::string unused;           // Why the port is not used, or empty.

  [[nodiscard]] std::string name() const { return device + ":" + std::to_string(number); }
};

// Whether a device only manages switches: it is a subnet management interface (SMI), or leads to
// the NVSwitches of an HGX board. The arguments are its netlink attributes and its PCI VPD.
bool is_for_management(std::string_view attributes, std::string_view vpd);

// Sets `unused` in each port that is not to be used, unless it is set already.
void choose_ports(std::span<Port> ports, const VerbsSettings& settings);
// The ports that were chosen. Throws why there are none, or if a device in the settings is not
// among them.
std::vector<Port> chosen_ports(std::span<const Port> ports, const VerbsSettings& settings);
// Divides the chosen ports evenly into groups of up to `max_rails`. Each link uses one group.
std::vector<std::vector<Port>> port_groups(std::span<const Port> chosen);

std::optional<PartitionKey> choose_pkey(const Port& port, const VerbsSettings& settings);

// A device lists the RoCE GIDs of all network namespaces, each with its interface's index there.
// `addresses` are those of this namespace.
bool is_foreign(const Gid& gid, unsigned interface, std::span<const InterfaceAddress> addresses);
// The LID by which other InfiniBand subnets reach a GID through a router, or 0.
uint16_t flid_of(const Gid& gid);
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
