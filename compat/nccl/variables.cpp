#include "compat/nccl/variables.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <sstream>

#include "compat/nccl/log.hpp"

namespace tutti::nccl {
namespace {

std::string trimmed(std::string text) {
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return text.erase(0, text.find_first_not_of(" \t\r\n"));
}

std::string from_environment(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? trimmed(value) : "";
}

// People copy these lines from shell scripts, so a value may have quotes, or a comment after it.
std::string value_of(const std::string& text) {
  const std::string value = trimmed(text);
  if (value.starts_with('"') || value.starts_with('\''))
    return value.substr(1, value.find(value[0], 1) - 1);
  return trimmed(text.substr(0, std::min(text.find(" #"), text.find("\t#"))));
}

// Lines are [export] NAME=VALUE, and as in NCCL the first for a name wins.
void read_file(const std::string& path, std::map<std::string, std::string>& values) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(byte_order_mark)) line.erase(0, byte_order_mark.size());
    const size_t equals = line.find('=');
    std::string name = trimmed(line.substr(0, equals));
    if (name.starts_with("export ")) name = trimmed(name.substr(name.find(' ')));
    if (equals != line.npos && name.starts_with("NCCL_"))
      values.emplace(name, value_of(line.substr(equals + 1)));
  }
}

std::map<std::string, std::string> read_files() {
  std::map<std::string, std::string> values;
  const std::string named = from_environment("NCCL_CONF_FILE");
  read_file(named.empty() ? from_environment("HOME") + "/.nccl.conf" : named, values);
  read_file("/etc/nccl.conf", values);
  return values;
}

}  // namespace

std::string variable(const char* name) {
  if (std::getenv(name) != nullptr) return from_environment(name);
  static const auto& from_files = *new std::map(read_files());
  const auto found = from_files.find(name);
  return found != from_files.end() ? found->second : "";
}

std::string keyword(const char* name) { return lowered(variable(name)); }

std::optional<long> number(const char* name) {
  const std::string text = variable(name);
  char* end = nullptr;
  const long value = std::strtol(text.c_str(), &end, 0);
  if (end != text.c_str()) return value;
  if (!text.empty())
    log_once(Level::warn, fmt::format("ignoring {}={}, which is no number", name, text));
  return std::nullopt;
}

std::string lowered(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char one) { return std::tolower(one); });
  return text;
}

std::vector<std::string> items(const std::string& list, char separator) {
  std::vector<std::string> parts;
  std::istringstream text(list);
  for (std::string part; std::getline(text, part, separator);) parts.push_back(trimmed(part));
  return parts;
}

}  // namespace tutti::nccl
