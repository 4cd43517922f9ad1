// A survey and its findings, for people and for programs.
#pragma once

#include "tools/info/cluster/judge.hpp"

namespace tutti::info::cluster {

// Has a row for each pair if there are few hosts or `all_pairs` is set, and else one for each host.
std::string as_text(const Survey& survey, std::span<const Finding> findings, bool all_pairs);
std::string as_json(const Survey& survey, std::span<const Finding> findings);

}  // namespace tutti::info::cluster
