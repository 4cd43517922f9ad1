#include "lib/bootstrap/launchers/variables.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <set>

#include "lib/os/log.hpp"

namespace tutti {
namespace {

bool was_started_with(const std::string& process, std::span<const char* const> names) {
  std::set<std::string> missing;
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) missing.insert(fmt::format("{}={}", name, value));
  }
  std::ifstream file(fmt::format("/proc/{}/environ", process));
  for (std::string entry; std::getline(file, entry, '\0');) missing.erase(entry);
  return missing.empty();
}

std::string parent_of(const std::string& process) {
  std::ifstream file(fmt::format("/proc/{}/status", process));
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("PPid:\t")) return line.substr(line.find('\t') + 1);
  }
  return "0";
}

}  // namespace

std::string variable(const char* name) {
  constexpr const char* spaces = " \t\r\n";
  const char* given = std::getenv(name);
  std::string value = given == nullptr ? "" : given;
  value.erase(value.find_last_not_of(spaces) + 1);
  return value.erase(0, value.find_first_not_of(spaces));
}

int whole_variable(const char* name, int least, int most) {
  const std::string text = variable(name);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != 0 || value < least || value > most) {
    refuse("{} is \"{}\", but must be a whole number from {} to {}", name, text, least, most);
  }
  return value;
}

int generations_with(std::span<const char* const> names) {
  int count = 0;
  for (std::string process = "self"; was_started_with(process, names); ++count) {
    process = parent_of(process);
  }
  return count;
}

}  // namespace tutti
