#include "tools/info/cluster/profile.hpp"

#include <fmt/format.h>
#include <glob.h>
#include <openssl/crypto.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <charconv>
#include <fstream>
#include <set>

#include "lib/bootstrap/ticket.hpp"

namespace tutti::info::cluster {
namespace {

using Keys = std::initializer_list<std::string_view>;

// Without these a rank cannot find the others.
const Keys place_keys{"rank", "size", "address", "ticket", "secret", "strict"};
// These say where a rank may listen, for how long it waits, and what it logs meanwhile.
const Keys meeting_keys{"interface", "ports", "timeout", "silence", "log"};
// These are meant to differ between ranks.
const Keys own_keys{"rank", "size", "address", "cpus", "contacts", "rejoin"};
// With these the check would outlast its ranks, or overwrite a job's files.
const Keys unwanted_keys{"survive", "rejoin", "contacts", "trace"};

bool is_among(const auto& keys, std::string_view key) { return std::ranges::count(keys, key) > 0; }

// One spelling for each value, so that "TCP, shm" and "tcp,shm", or "20" and "20.0", do not differ.
std::string normal_value(const Settings& settings, const Setting& setting) {
  std::string text = settings.text_of(setting.key);
  if (setting.key == "name" || text.find('/') != std::string::npos) return text;
  std::erase_if(text, [](unsigned char character) { return std::isspace(character) != 0; });
  for (char& character : text) character = static_cast<char>(std::tolower(uint8_t(character)));
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && *end == 0 ? fmt::format("{}", number) : text;
}

// The different first lines of the files that match.
std::string first_lines(const char* pattern) {
  std::set<std::string> lines;
  glob_t files{};
  glob(pattern, 0, nullptr, &files);
  for (const char* path : std::span(files.gl_pathv, files.gl_pathc)) {
    std::ifstream file(path);
    std::string line;
    if (!std::getline(file, line)) continue;
    std::ranges::replace(line, '\t', ' ');
    lines.emplace(trimmed(line));
  }
  globfree(&files);
  return fmt::format("{}", fmt::join(lines, ","));
}

std::vector<Property> describe_system() {
  utsname system{};
  uname(&system);
  std::array<char, 64> libc{};
  confstr(_CS_GNU_LIBC_VERSION, libc.data(), libc.size());
  std::vector<Property> properties{
      {"tutti", TUTTI_VERSION},
      {"kernel", system.release},
      {"architecture", system.machine},
      {"C library", libc.data()},
      {"OpenSSL", OpenSSL_version(OPENSSL_VERSION_STRING)},
      {"NVIDIA driver", first_lines("/sys/module/nvidia/version")},
      {"RDMA firmware", first_lines("/sys/class/infiniband/*/fw_ver")},
      {"tcp_congestion_control", first_lines("/proc/sys/net/ipv4/tcp_congestion_control")},
      {"tcp_wmem", first_lines("/proc/sys/net/ipv4/tcp_wmem")}};
  // The limit matters only to RDMA.
  if (rlimit limit{}; !first_lines("/sys/class/infiniband/*/node_type").empty() &&
                      getrlimit(RLIMIT_MEMLOCK, &limit) == 0) {
    properties.push_back({"ulimit -l", limit.rlim_cur == RLIM_INFINITY
                                           ? "unlimited"
                                           : std::to_string(limit.rlim_cur >> 10)});
  }
  return properties;
}

}  // namespace

OwnSettings::OwnSettings() : profile_{describe_system()} {
  for (const Setting& setting : setting_table()) {
    const char* value = std::getenv(variable_of(setting).c_str());
    if (value == nullptr || *value == 0 || is_among(place_keys, setting.key)) continue;
    try {
      Config trial;
      trial.set(setting.key, value);
      // A list of interfaces is also bad if this host cannot listen on any of them.
      if (setting.key == "interface")
        open_ticket(Settings().overridden_by(&trial), Host::survey(), false);
    } catch (const Failure& failure) {
      profile_.errors.emplace_back(failure.what());
      valid_.set(setting.key, setting.fallback);
    }
  }
  add_settings();
}

// A bad setting has no value to compare.
void OwnSettings::add_settings() {
  const Settings settings = Settings::resolve(&valid_);
  std::map<std::string, Property> properties;
  const auto add = [&](std::string_view key, std::string value, bool must_agree) {
    if (is_among(own_keys, key) || valid_.values.contains(key)) return;
    properties[std::string(key)] = {std::string(key), std::move(value), true, must_agree};
  };
  for (const auto& [key, value] : settings.of_transports) add(key, value, false);
  for (const Setting& setting : setting_table()) {
    if (setting.confidential) continue;
    add(setting.key, normal_value(settings, setting), setting.key == "name");
  }
  for (const std::string& entry : settings.shared()) {
    const size_t equals = entry.find('=');
    add(entry.substr(0, equals), entry.substr(equals + 1), true);
  }
  for (auto& [key, property] : properties) profile_.properties.push_back(std::move(property));
}

Config OwnSettings::for_meeting() const {
  Config config = valid_;
  for (const Setting& setting : setting_table()) {
    if (is_among(place_keys, setting.key) || is_among(meeting_keys, setting.key)) continue;
    config.set(setting.key, setting.fallback);
  }
  config.set("transports", "shm,tcp");
  config.set("connections", "1");
  config.set("name", "tutti-info");
  return config;
}

Config OwnSettings::for_links(std::span<const std::string> differing) const {
  Config config = valid_;
  for (const Setting& setting : setting_table()) {
    if (is_among(unwanted_keys, setting.key) || is_among(differing, setting.key))
      config.set(setting.key, setting.fallback);
  }
  config.set("name", "tutti-info links");
  return config;
}

}  // namespace tutti::info::cluster
