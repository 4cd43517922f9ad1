// What stands out in a survey. These are pure functions.
#pragma once

#include <map>

#include "tools/info/cluster/survey.hpp"

namespace tutti::info::cluster {

// A NIC or a PCIe slot that runs at half its speed must count as slow.
inline constexpr double least_slow_factor = 1 / 0.6;

// One of the values of a property that differs.
struct Variant {
  std::string value;
  std::vector<int> hosts;
  std::vector<int> ranks;
};

// docs/reference/tutti-info.md lists the kinds and their subjects.
struct Finding {
  std::string kind;
  std::string subject;
  std::string text;
  std::vector<int> hosts;
  std::vector<int> peers;         // A finding about links covers each host with each peer.
  std::vector<Variant> variants;  // The most common first.
};

std::vector<Finding> judge(const Survey& survey);
// How many times worse than the usual link a link must be, to count as slow. Noise raises this.
double slow_factor(const Survey& survey);
// The indices of the pairs that seem slow, and are worth another sample.
std::vector<size_t> find_slow_pairs(const Survey& survey);
// The hosts that have failed with several working hosts and have worked with none, each with its
// first problem. Each of their other pairs would delay a round by a timeout.
std::map<int, std::string> find_hopeless_hosts(const Survey& survey);

}  // namespace tutti::info::cluster
