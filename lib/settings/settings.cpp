#include "lib/settings/settings.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <numeric>

#include "algorithms/planner.hpp"
#include "lib/modules/loader.hpp"

#include "lib/settings/tuning.hpp"

namespace tutti {
namespace {

using Text = std::string_view;

constexpr std::array<Text, 5> level_names{"off", "error", "warn", "info", "debug"};

struct Expected : std::runtime_error {
  using runtime_error::runtime_error;
};

std::string recased(Text text, int (*convert)(int)) {
  std::string result(text);
  for (char& character : result) character = static_cast<char>(convert(uint8_t(character)));
  return result;
}

std::string keyword(Text text) { return recased(trimmed(text), tolower); }

std::vector<std::string> items(Text list) {
  std::vector<std::string> result;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    if (const Text item = trimmed(list.substr(start, end - start)); !item.empty()) {
      result.emplace_back(item);
    }
    start = end + 1;
  }
  return result;
}

template <class Number>
std::optional<Number> number(Text text) {
  text = trimmed(text);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

int integer(Text text, int least, int most) {
  const auto value = number<int>(text);
  if (value && *value >= least && *value <= most) return *value;
  throw Expected(fmt::format("a whole number from {} to {}", least, most));
}

// Gives 0 for auto.
int count_or_auto(Text text, int most) {
  if (keyword(text) == "auto") return 0;
  if (const auto value = number<int>(text); value >= 1 && value <= most) return *value;
  throw Expected(fmt::format("a whole number from 1 to {}, or auto", most));
}

double seconds(Text text) {
  if (const auto value = number<double>(text); value > 0) return *value;
  throw Expected("a positive number of seconds, or inf");
}

size_t choice(Text text, std::span<const Text> names) {
  const auto found = std::ranges::find(names, keyword(text));
  if (found == names.end()) throw Expected(fmt::format("one of {}", fmt::join(names, ", ")));
  return found - names.begin();
}

bool flag(Text text) {
  constexpr std::array<Text, 8> names{"0", "1", "false", "true", "no", "yes", "off", "on"};
  return choice(text, names) % 2 == 1;
}

// Reads a list such as "3, 8-11".
std::vector<int> ranges(Text list, int least, int most) {
  std::vector<bool> listed(most + 1);
  for (const std::string& item : items(list)) {
    const size_t dash = item.find('-');
    const auto first = number<int>(Text(item).substr(0, dash));
    const auto last = dash == Text::npos ? first : number<int>(Text(item).substr(dash + 1));
    if (!first || !last || *first < least || *first > *last || *last > most) {
      throw Expected(fmt::format("numbers or ranges (first-last) from {} to {}", least, most));
    }
    std::fill(listed.begin() + *first, listed.begin() + *last + 1, true);
  }
  std::vector<int> result;
  for (int value = least; value <= most; ++value) {
    if (listed[value]) result.push_back(value);
  }
  return result;
}

void set_address(Settings& settings, Text value) {
  settings.address = parse_host_and_port(value);
  if (!settings.address) throw Expected("host:port or [v6]:port, with a port from 1 to 65535");
}

void set_transports(Settings& settings, Text value) {
  const std::vector<std::string> known = transport_names();
  const Expected expected(
      fmt::format("a list of {}, or the paths of modules", fmt::join(known, ", ")));
  settings.transports.clear();
  for (const std::string& item : items(value)) {
    const std::string name = is_module_path(item) ? item : keyword(item);
    if (!is_module_path(name) && std::ranges::count(known, name) == 0) throw Expected(expected);
    if (std::ranges::count(settings.transports, name) == 0) settings.transports.push_back(name);
  }
  if (settings.transports.empty()) throw Expected(expected);
}

// The table checks the settings of tutti's own transports, so a wrong value is refused even on a
// host that lacks the module.
void pass_on(Settings& settings, const char* key, int value) {
  settings.of_transports[key] = std::to_string(value);
}

std::string flag_or_auto(Text value) try {
  return keyword(value) == "auto" ? "auto" : flag(value) ? "1" : "0";
} catch (const Expected& expected) {
  throw Expected(fmt::format("auto, or {}", expected.what()));
}

// NCCL takes an index, and UCX the key itself.
void set_verbs_pkey(Settings& settings, Text value) {
  const std::string text = keyword(value);
  const bool is_key = text.starts_with("0x");
  uint16_t parsed = 0;
  const char* const last = text.data() + text.size();
  const auto [end, error] = std::from_chars(&text[is_key ? 2 : 0], last, parsed, is_key ? 16 : 10);
  if (error != std::errc() || end != last) {
    throw Expected("an index such as 1, or a partition key such as 0x8001");
  }
  settings.of_transports["verbs_pkey"] = text;
}

void set_verbs_mtu(Settings& settings, Text value) {
  const unsigned bytes = number<unsigned>(value).value_or(0);
  if (!std::has_single_bit(bytes) || bytes < 256 || bytes > 4096) {
    throw Expected("256, 512, 1024, 2048 or 4096");
  }
  pass_on(settings, "verbs_mtu", static_cast<int>(bytes));
}

void set_spin(Settings& settings, Text value) {
  settings.spin = number<double>(value);
  if (keyword(value) != "auto" && !(settings.spin >= 0)) throw Expected("seconds, inf or auto");
}

void set_name(Settings& settings, Text value) {
  if (value.size() > TUTTI_LABEL_MAX) throw Expected("at most 255 bytes");
  settings.name = printable(value);
}

template <bool Settings::*Field>
constexpr Setting flag_row(Text key, Text meaning) {
  return {key, "0", meaning, [](Settings& s, Text v) { s.*Field = flag(v); }, false, true};
}

constexpr auto table = std::to_array<Setting>({
    {"rank", "", "this process's rank; by default, from the launcher",
     [](Settings& s, Text v) { s.rank = integer(v, 0, max_ranks - 1); }},
    {"size", "", "the number of ranks; by default, from the launcher",
     [](Settings& s, Text v) { s.size = integer(v, 1, max_ranks); }},
    {"address", "", "the host:port or [v6]:port at which rank 0 listens", set_address},
    {"ticket", "", "a ticket or a unique id, in place of an address",
     [](Settings& s, Text v) { s.ticket = trimmed(v); }, true},
    flag_row<&Settings::strict>(
        "strict", "with no sign of a launcher, fail instead of forming a group of one"),
    {"timeout", "600", "seconds, or inf, to wait for a live rank, in init and in each operation",
     [](Settings& s, Text v) { s.timeout = seconds(v); }},
    {"silence", "20", "seconds, or inf, after which a rank that answers nothing counts as lost",
     [](Settings& s, Text v) { s.silence = seconds(v); }},
    {"transports", "cuda_ipc,shm,verbs,tcp",
     "those that may carry data, best first; the unusable ones are passed over", set_transports},
    {"algorithm", "auto", "forces an algorithm; a collective that lacks it uses auto",
     [](Settings& s, Text v) { s.algorithm = algorithm_names()[choice(v, algorithm_names())]; }},
    {"tuning", "", "a file from tutti-tune, with the costs by which auto picks an algorithm",
     [](Settings& s, Text v) { s.costs = read_tuning(std::string(v)); }},
    flag_row<&Settings::reproducible>(
        "reproducible", "add in one fixed order; it overrides algorithm and narrow_partials"),
    flag_row<&Settings::narrow_partials>(
        "narrow_partials",
        "send partial sums of 8- and 16-bit floats in their own type, rounded at each step"),
    flag_row<&Settings::survive>("survive", "carry on without lost ranks"),
    flag_row<&Settings::rejoin>(
        "rejoin", "in init, take the place of a lost rank in a running job that survives"),
    {"contacts", "", "a file in which a rank that survives leaves its replacement a way to the job",
     [](Settings& s, Text v) { s.contacts = v; }},
    {"single_copy", "auto",
     "on one host, read peers' private buffers with process_vm_readv; auto, 0 or 1",
     [](Settings& s, Text v) { s.of_transports["single_copy"] = flag_or_auto(v); }},
    {"cuda_buffer", "65536",
     "KiB of device memory, and at most of pinned memory, for a rank's queues on a GPU",
     [](Settings& s, Text v) {
       s.cuda_buffer = size_t(integer(v, 4, max_cuda_buffer >> 10)) << 10;
     }},
    flag_row<&Settings::gpudirect>(
        "gpudirect", "let RDMA devices read and write GPU memory; it has not run on real hardware"),
    {"interface", "", "the network interfaces to use, such as eth0,ib or ^docker,lo or 10.0.0.0/8",
     [](Settings& s, Text v) { s.interfaces = items(v); }},
    {"ports", "", "the TCP ports that a process may listen at, such as 5000-5007",
     [](Settings& s, Text v) { s.ports = ranges(v, 1, UINT16_MAX); }},
    {"connections", "auto", "TCP connections to each peer on another host, for each interface",
     [](Settings& s, Text v) { s.connections = count_or_auto(v, 16); }},
    {"verbs_devices", "",
     "the RDMA devices or ports to use, such as mlx5_0,mlx5_1:2; by default, the nearest",
     [](Settings& s, Text v) {
       s.of_transports["verbs_devices"] = fmt::format("{}", fmt::join(items(v), ","));
     }},
    {"verbs_gid", "", "the index of the GID to use; by default, a routable RoCE v2 entry",
     [](Settings& s, Text v) { pass_on(s, "verbs_gid", integer(v, 0, UINT8_MAX)); }},
    {"verbs_pkey", "", "the InfiniBand partition key: an index, or the key itself, such as 0x8001",
     set_verbs_pkey},
    {"verbs_mtu", "", "the largest RDMA packet, in bytes; by default, what both ports allow",
     set_verbs_mtu},
    {"verbs_traffic_class", "0", "the traffic class of RoCE and routed InfiniBand packets",
     [](Settings& s, Text v) { pass_on(s, "verbs_traffic_class", integer(v, 0, UINT8_MAX)); }},
    {"verbs_service_level", "0", "the service level of RDMA packets",
     [](Settings& s, Text v) { pass_on(s, "verbs_service_level", integer(v, 0, 15)); }},
    {"verbs_timeout", "20",
     "an RDMA packet is sent again after 4.096 microseconds times 2 to this power",
     [](Settings& s, Text v) { pass_on(s, "verbs_timeout", integer(v, 0, 31)); }},
    {"verbs_retries", "7", "how often an RDMA packet is sent again before its link fails",
     [](Settings& s, Text v) { pass_on(s, "verbs_retries", integer(v, 0, 7)); }},
    {"verbs_connect_retries", "34", "how often a RoCE connection that has timed out is tried again",
     [](Settings& s, Text v) { pass_on(s, "verbs_connect_retries", integer(v, 0, 1000)); }},
    {"verbs_pin", "auto",
     "pin an unregistered buffer for each large message, or copy it; auto, 0 or 1",
     [](Settings& s, Text v) { s.of_transports["verbs_pin"] = flag_or_auto(v); }},
    {"secret", "", "only ranks that know it can join; tutti-run and tickets bring their own",
     [](Settings& s, Text v) { s.secret = v; }, true},
    {"encryption", "1", "encrypt the data that TCP carries between hosts; all ranks must agree",
     [](Settings& s, Text v) { s.encryption = flag(v); }, false, true},
    {"name", "", "the communicator's name in errors and store keys", set_name},
    {"spin", "auto", "seconds, or inf, for which a waiter spins before it sleeps", set_spin},
    {"threads", "auto", "how many threads work on a large call; by default, one for each own CPU",
     [](Settings& s, Text v) { s.threads = count_or_auto(v, max_channels); }},
    {"cpus", "", "the CPUs on which the library's own threads run, such as 0,4-7",
     [](Settings& s, Text v) { s.cpus = ranges(v, 0, CPU_SETSIZE - 1); }},
    {"log", "warn", "the level of messages: off, error, warn, info or debug",
     [](Settings& s, Text v) { s.verbosity = static_cast<int>(choice(v, level_names)); }},
    {"trace", "", "a folder for a timeline of every rank's calls and waits",
     [](Settings& s, Text v) { s.trace = v; }},
});

// A key that is not in the table may be declared by one of the modules in `transports`.
std::optional<Setting> find_setting(const std::string& key,
                                    std::span<const std::string> transports) {
  const auto* found = std::ranges::find(table, key, &Setting::key);
  if (found != table.end()) return *found;
  for (const std::string& transport : transports) {
    if (!key.starts_with(transport_name(transport) + "_")) continue;
    try {
      const std::span<const Text> keys = load_transport(transport).settings;
      if (const auto own = std::ranges::find(keys, key); own != keys.end()) return Setting{*own};
    } catch (const Failure&) {
      // Init reports why the module cannot be loaded.
    }
  }
  return std::nullopt;
}

Setting setting_named(Text key, std::span<const std::string> transports) {
  if (const std::optional<Setting> found = find_setting(keyword(key), transports)) return *found;
  std::array<Text, table.size()> keys;
  std::ranges::transform(table, keys.begin(), &Setting::key);
  refuse("there is no setting \"{}\"; the keys are {}", key, fmt::join(keys, ", "));
}

void apply(Settings& settings, const Setting& setting, Text value, Text origin) try {
  if (setting.apply != nullptr) setting.apply(settings, value);
  if (setting.apply == nullptr) settings.of_transports[std::string(setting.key)] = trimmed(value);
  settings.texts[setting.key] = value;
} catch (const Expected& expected) {
  refuse("{} is \"{}\", but must be {}", origin, value, expected.what());
}

size_t edit_distance(Text from, Text to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (character == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

// Applies the variables of modules' settings, and warns of those that name no setting at all.
void read_other_variables(Settings& settings, const Config* config) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const Text name = Text(*entry).substr(0, Text(*entry).find('='));
    if (!name.starts_with("TUTTI_")) continue;
    const std::optional<Setting> setting =
        find_setting(keyword(name.substr(6)), settings.transports);
    if (setting && variable_of(*setting) == name) {
      const Text value = Text(*entry).substr(name.size() + 1);
      const bool is_overridden = config != nullptr && config->values.contains(setting->key);
      if (!setting->apply && !value.empty() && !is_overridden)
        apply(settings, *setting, value, name);
      continue;
    }
    const Setting& nearest = *std::ranges::min_element(table, {}, [&](const Setting& known) {
      return edit_distance(recased(name, toupper), variable_of(known));
    });
    warn_once(settings.verbosity, fmt::format("ignoring the unknown variable {}; did you mean {}?",
                                              name, variable_of(nearest)));
  }
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == Text::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first);
}

int parse_integer(std::string_view origin, std::string_view text, int least, int most) try {
  return integer(text, least, most);
} catch (const Expected& expected) {
  refuse("{} is \"{}\", but must be {}", origin, text, expected.what());
}

std::string variable_of(const Setting& setting) { return "TUTTI_" + recased(setting.key, toupper); }

std::span<const Setting> setting_table() { return table; }

std::optional<HostAndPort> parse_host_and_port(std::string_view text) {
  text = trimmed(text);
  const size_t colon = text.rfind(':');
  if (colon == Text::npos) return std::nullopt;
  Text host = trimmed(text.substr(0, colon));
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find_first_of(":[]") != Text::npos) {
    return std::nullopt;
  }
  const auto port = number<uint16_t>(text.substr(colon + 1));
  if (host.empty() || port.value_or(0) == 0) return std::nullopt;
  return HostAndPort{keyword(host), *port};
}

void Config::set(std::string_view key, std::string_view value) {
  const char* variable = std::getenv("TUTTI_TRANSPORTS");
  std::vector<std::string> transports = items(values.contains("transports") ? values["transports"]
                                              : variable                    ? variable
                                                                            : "");
  std::ranges::copy(transport_names(), std::back_inserter(transports));
  const Setting setting = setting_named(key, transports);
  // An empty value leaves unset a setting that has no default, whatever its variable says.
  if (Settings trial; !value.empty() || !setting.fallback.empty()) {
    apply(trial, setting, value, fmt::format("the setting {}", setting.key));
  }
  values[setting.key] = value;
}

Settings Settings::resolve(const Config* config) {
  Settings settings;
  for (const Setting& setting : table) {
    if (config != nullptr && config->values.contains(setting.key)) continue;
    const std::string variable = variable_of(setting);
    const char* given = std::getenv(variable.c_str());
    const Text value = given != nullptr && *given != 0 ? given : setting.fallback;
    if (!value.empty()) apply(settings, setting, value, variable);
  }
  settings = settings.overridden_by(config);
  read_other_variables(settings, config);
  return settings;
}

Settings Settings::overridden_by(const Config* config) const {
  Settings settings = *this;
  if (config == nullptr) return settings;
  for (const auto& [key, value] : config->values) {
    if (!value.empty())
      apply(settings, find_setting(std::string(key), {}).value_or(Setting{key}), value, key);
  }
  if (config->store) settings.store = config->store;
  if (config->interrupt.callback != nullptr) settings.interrupt = config->interrupt;
  return settings;
}

std::string Settings::text_of(std::string_view key) const {
  const Setting setting = setting_named(key, transports);
  if (setting.confidential) refuse("the setting {} is confidential", setting.key);
  if (setting.key == "name") return name;  // A split makes one up.
  const auto text = texts.find(setting.key);
  if (text == texts.end()) return "";
  if (setting.key == "single_copy" || setting.key == "verbs_pin") {
    return of_transports.at(std::string(setting.key));
  }
  return setting.is_flag ? std::to_string(int{flag(text->second)}) : text->second;
}

std::vector<std::string> Settings::shared() const {
  return {fmt::format("algorithm={}", algorithm),
          fmt::format("reproducible={:d}", reproducible),
          fmt::format("narrow_partials={:d}", narrow_partials),
          fmt::format("survive={:d}", survive),
          fmt::format("encryption={:d}", encryption),
          fmt::format("tuning={}", costs ? fingerprint(*costs) : "none")};
}

}  // namespace tutti
