#include "lib/bootstrap/launchers/variables.hpp"

#include <fstream>
#include <set>

#include "lib/settings/settings.hpp"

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
  const char* given = std::getenv(name);
  return std::string(trimmed(given == nullptr ? "" : given));
}

int whole_variable(const char* name, int least, int most) {
  return parse_integer(name, variable(name), least, most);
}

int ancestors_with(std::span<const char* const> names) {
  int count = 0;
  for (std::string process = "self"; was_started_with(process, names); ++count) {
    process = parent_of(process);
  }
  return count;
}

}  // namespace tutti
