// The settings. One table defines each of them, for tutti_config_set, the TUTTI_* variables,
// tutti-info and docs/reference/settings.md.
#pragma once

#include <tutti/module.hpp>

#include "algorithms/cost.hpp"
#include "lib/os/deadline.hpp"

namespace tutti {

inline constexpr int max_ranks = 1 << 20;
inline constexpr size_t max_cuda_buffer = size_t{1} << 30;

// The text without the white space round it.
std::string_view trimmed(std::string_view text);
// Throws TUTTI_INVALID_ARGUMENT, naming `origin`, unless the text is such a number.
int parse_integer(std::string_view origin, std::string_view text, int least, int most);

struct HostAndPort {
  std::string host;
  uint16_t port = 0;
};
// Reads `host:port` or `[v6]:port`.
std::optional<HostAndPort> parse_host_and_port(std::string_view text);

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
  // The settings that all ranks must agree on, each as "key=value".
  [[nodiscard]] std::vector<std::string> shared() const;
  // For tutti_comm_setting. Refuses an unknown or confidential key.
  [[nodiscard]] std::string text_of(std::string_view key) const;
  // After how many seconds a shrink leaves out a rank that answers nothing. The floor keeps an
  // ordinary delay in scheduling from looking like a stop.
  [[nodiscard]] double silence_in_shrink() const {
    return std::min(silence, std::max(timeout, 0.5));
  }
  // Whether the partial sums and products of narrow floats are float32.
  [[nodiscard]] bool wide_partials() const { return reproducible || !narrow_partials; }
  // Of the tree down which init passes the ranks' cards. Rank 0 cannot serve a huge job alone.
  [[nodiscard]] int card_fan_out(int ranks) const {
    return cards_from_root && ranks <= 2048 ? ranks : 8;
  }

  std::optional<int> rank;
  std::optional<int> size;
  std::optional<HostAndPort> address;
  std::string ticket;
  bool strict = false;
  double timeout = 0;
  double silence = 0;
  std::vector<std::string> transports;               // Names, or paths of modules.
  std::map<std::string, std::string> of_transports;  // ModuleContext::settings.
  std::string_view algorithm;
  bool reproducible = false;
  bool narrow_partials = false;
  bool survive = false;
  bool rejoin = false;
  std::string contacts;

  size_t cuda_buffer = 0;  // In bytes.
  bool gpudirect = false;
  bool encryption = true;
  std::vector<std::string> interfaces;
  std::vector<int> ports;
  int connections = 0;  // 0 for auto, as in `threads`.
  int threads = 0;
  std::string secret;
  std::string name;
  std::optional<double> spin;
  std::vector<int> cpus;
  int verbosity = TUTTI_LOG_WARN;
  std::string trace;
  std::optional<Costs> costs;  // From a tuning file.

  bool cards_from_root = false;  // For tutti-info, whose init may need only rank 0's links.
  std::optional<tutti_store> store;
  Interrupt interrupt;
  std::map<std::string_view, std::string> texts;  // Each value as it was written.
};

struct Setting {
  std::string_view key;
  std::string_view fallback;  // The default. An empty value means "not set".
  std::string_view meaning;
  // Throws a description of a good value. Null for a module's own setting, which is passed on as
  // text.
  void (*apply)(Settings& settings, std::string_view value) = nullptr;
  bool confidential = false;
  bool is_flag = false;
};

std::span<const Setting> setting_table();
// Such as "TUTTI_TIMEOUT".
std::string variable_of(const Setting& setting);

}  // namespace tutti
