// What a check of the cluster learns, as plain data, and the order in which it measures the pairs.
#pragma once

#include <array>
#include <span>
#include <string>
#include <tuple>
#include <vector>

namespace tutti::info::cluster {

// A setting, a version or the like, which should be the same on all ranks.
struct Property {
  std::string name;
  std::string value;
  bool is_setting = false;
  bool must_agree = false;  // Init refuses ranks that differ in it.

  auto fields() { return std::tie(name, value, is_setting, must_agree); }
};

// What a rank tells of itself.
struct Profile {
  std::vector<Property> properties;
  std::vector<std::string> errors;

  auto fields() { return std::tie(properties, errors); }
};

struct HostRanks {
  std::string name;  // No other host has it.
  std::vector<int> ranks;
};

// The interfaces or RDMA ports by which one end of a link sends.
struct Ports {
  std::vector<std::string> names;
  std::vector<int> mtus;

  auto fields() { return std::tie(names, mtus); }
};

struct Sample {
  double delay = 0;               // In seconds: half of the shortest round trip.
  std::array<double, 2> rates{};  // In bytes per second, from each end to the other.
  double spread = 1;              // How many times faster the fastest burst was than the slowest.
};

// The link between a rank on each of two hosts, or between two ranks of one host.
struct Pair {
  std::array<int, 2> hosts{};
  bool was_tried = false;
  std::string transport;  // Empty if no link was made.
  std::string fallback;   // Why a better transport has failed.
  std::array<Ports, 2> ports;
  std::vector<Sample> samples;  // A pair that seems slow gets more than one.
  std::string problem;          // Why there is no sample.

  [[nodiscard]] bool is_local() const { return hosts[0] == hosts[1]; }
  // The best of each figure, since noise only ever makes a link look slower.
  [[nodiscard]] Sample best() const;
};

struct Survey {
  std::vector<HostRanks> hosts;
  std::vector<Profile> profiles;  // By rank.
  std::vector<Pair> pairs;
};

// Puts pairs of different hosts, by their indices, into rounds in which no host is in two pairs.
// There are at most as many rounds as hosts.
std::vector<std::vector<size_t>> schedule(const Survey& survey, std::vector<size_t> pairs);

// Such as the median for 0.5. There must be a value.
double quantile(std::vector<double> values, double fraction);

// Names as Slurm writes them, such as "login,node[01-04,07]".
std::string fold_names(std::span<const std::string> names);
std::string format_delay(double seconds);
std::string format_rate(double bytes_per_second);

}  // namespace tutti::info::cluster
