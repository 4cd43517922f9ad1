// The file that MLX_HOSTFILE names: a JSON array in rank order, of arrays of "ip:port".
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "lib/bootstrap/launchers/launch.hpp"

namespace tutti {
namespace {

constexpr size_t max_bytes = 16 << 20;

std::string read_text(const std::string& path) {
  std::ifstream file(path);
  std::string text;
  for (char letter = 0; text.size() <= max_bytes && file.get(letter);) text += letter;
  if (text.size() > max_bytes) refuse("it is larger than {} MiB", max_bytes >> 20);
  if (!file.eof()) refuse("{}", std::strerror(errno));
  return text;
}

HostAndPort first_address(const nlohmann::json& entry, size_t rank) {
  const bool listed = entry.is_array() && !entry.empty() && entry[0].is_string();
  const auto address = listed ? parse_host_and_port(entry[0].get<std::string>()) : std::nullopt;
  if (!address) refuse("the entry of rank {} must be like [\"192.0.2.1:5000\"]", rank);
  return *address;
}

}  // namespace

std::vector<HostAndPort> read_mlx_hostfile(const std::string& path) try {
  const std::string text = read_text(path);
  if (trimmed(text).empty()) return {};
  const auto root = nlohmann::json::parse(text, nullptr, true, /*ignore_comments=*/true);
  if (!root.is_array() || root.empty() || root.size() > max_ranks) {
    refuse("it must be an array with an entry for each rank");
  }
  std::vector<HostAndPort> ranks;
  for (const nlohmann::json& entry : root) ranks.push_back(first_address(entry, ranks.size()));
  return ranks;
} catch (const std::exception& error) {
  refuse("cannot read MLX_HOSTFILE, {}: {}", path, error.what());
}

}  // namespace tutti
