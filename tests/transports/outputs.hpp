// What the ranks of a job have said about their transports.
#pragma once

#include <sstream>

#include "tests/support/job.hpp"

namespace tutti::testing {

// For use in a rank: its warnings then say that they are.
inline void mark_warnings() {
  const auto print = [](void* /*context*/, tutti_log_level level, const char* text) {
    fmt::print(stderr, "{}{}\n", level <= TUTTI_LOG_WARN ? "warning: " : "", text);
  };
  RANK_OK(tutti_set_log_callback(print, nullptr));
}

// The lines of a rank's output that contain the phrase.
inline std::vector<std::string> lines_with(const Job& job, int rank, std::string_view phrase) {
  std::vector<std::string> lines;
  std::istringstream output(job.output(rank));
  for (std::string line; std::getline(output, line);) {
    if (contains(line, phrase)) lines.push_back(line);
  }
  return lines;
}

// With log=info. All the links between the two ranks use one transport, and this gives its name.
inline std::string transport_used(const Job& job, int rank, int peer) {
  const std::string start = fmt::format("rank {} is linked to rank {} through ", rank, peer);
  std::string name;
  for (const std::string& line : lines_with(job, rank, start)) {
    const std::string its = line.substr(line.find(start) + start.size());
    name += its == name ? "" : its;
  }
  return name;
}

}  // namespace tutti::testing
