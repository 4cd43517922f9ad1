#include "lib/bootstrap/launchers/variables.hpp"

#include <charconv>
#include <set>

#include "lib/bootstrap/ancestors.hpp"
#include "lib/settings/settings.hpp"

namespace tutti {
namespace {

bool was_started_with(const std::string& process, std::span<const char* const> names) {
  std::set<std::string> missing;
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) missing.insert(fmt::format("{}={}", name, value));
  }
  for (const std::string& entry : strings_of(process, "environ")) missing.erase(entry);
  return missing.empty();
}

}  // namespace

std::string variable(const char* name) {
  const char* given = std::getenv(name);
  return std::string(trimmed(given == nullptr ? "" : given));
}

int whole_variable(const char* name, int least, int most) {
  return parse_integer(name, variable(name), least, most);
}

int count_variable(const char* name) {
  const std::string text = variable(name);
  int count = 0;
  std::from_chars(text.data(), text.data() + text.size(), count);
  return std::max(count, 0);
}

int ancestors_with(std::span<const char* const> names) {
  const std::vector<std::string> processes = lineage();
  const auto has_them = [&](const std::string& process) {
    return was_started_with(process, names);
  };
  return static_cast<int>(std::ranges::find_if_not(processes, has_them) - processes.begin());
}

}  // namespace tutti
