// The settings. One table defines each of them, for tutti_config_set, the TUTTI_* variables,
// tutti-info and docs/settings.md.
#pragma once

#include <tutti/tutti.h>
#include <tutti/module.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "algorithms/cost.hpp"
#include "lib/os/clock.hpp"

namespace tutti {

inline constexpr int max_ranks = 1 << 20;

// The transports that tutti knows of, and any others that are installed.
std::vector<std::string> transport_names();

struct HostAndPort {
  std::string host;
  uint16_t port = 0;
};
// Reads `host:port` or `[v6]:port`.
std::optional<HostAndPort> parse_host_and_port(std::string_view text);

struct Interrupt {
  tutti_interrupt_callback callback = nullptr;
  void* context = nullptr;

  [[nodiscard]] bool requested() const;
};

// What the caller has set, by key. Each value has been checked.
struct Config {
  void set(std::string_view key, std::string_view value);

  std::map<std::string_view, std::string> values;
  std::optional<tutti_store> store;
  Interrupt interrupt;
};

struct Settings {
  // The defaults, then the variables, then the config.
  static Settings resolve(const Config* config);
  // For a part: these settings, then the config.
  [[nodiscard]] Settings overridden_by(const Config* config) const;
  // Those that all ranks must agree on, as "key=value".
  [[nodiscard]] std::vector<std::string> shared() const;
  // For tutti_comm_setting. Refuses an unknown or confidential key.
  [[nodiscard]] std::string text_of(std::string_view key) const;
  // Whether the partial sums and products of narrow floats are float32.
  [[nodiscard]] bool wide_partials() const { return reproducible || !narrow_partials; }

  std::optional<int> rank;
  std::optional<int> size;
  std::optional<HostAndPort> address;
  std::string ticket;
  bool strict = false;
  double timeout = 0;
  double silence = 0;
  std::vector<std::string> transports;  // Names, or paths of modules.
  VerbsSettings verbs;
  std::string_view algorithm;
  bool reproducible = false;
  bool narrow_partials = false;
  bool survive = false;
  bool rejoin = false;
  std::string contacts;
  bool single_copy = false;
  size_t cuda_buffer = 0;  // In bytes.
  std::vector<std::string> interfaces;
  std::vector<int> ports;
  int connections = 1;
  std::string secret;
  std::string name;
  std::optional<double> spin;
  std::vector<int> cpus;
  int verbosity = TUTTI_LOG_WARN;
  std::string trace;
  std::optional<Costs> costs;  // From a tuning file.

  std::optional<tutti_store> store;
  Interrupt interrupt;
  std::map<std::string_view, std::string> texts;  // Each value as it was written.
};

struct Setting {
  std::string_view key;
  std::string_view fallback;  // The default. An empty value means "not set".
  std::string_view meaning;
  // Throws what a good value would be.
  void (*apply)(Settings& settings, std::string_view value);
  bool confidential = false;
  bool is_flag = false;
};

std::span<const Setting> setting_table();
// Such as "TUTTI_TIMEOUT".
std::string variable_of(const Setting& setting);

}  // namespace tutti
