#include "compat/nccl/settings.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "compat/nccl/abi.hpp"
#include "compat/nccl/errors.hpp"
#include "compat/nccl/log.hpp"
#include "compat/nccl/variables.hpp"

namespace tutti::nccl {
namespace {

// NCCL_IB_HCA is [^][=]DEVICE[:PORT],..., where without = each name is a prefix. It is a filter and
// may match nothing, so every item becomes a pattern.
std::string verbs_devices_of(const std::string& list) {
  const size_t signs = std::min(list.find_first_not_of("^="), list.size());
  const bool is_exact = list.find('=') < signs;
  std::vector<std::string> patterns;
  for (const std::string& item : items(list.substr(signs), ',')) {
    const std::vector<std::string> fields = items(item, ':');
    if (fields.empty() || fields[0].empty()) continue;
    const bool has_port = fields.size() > 1 && !fields[1].empty();
    const std::string port =
        has_port ? fields[1].substr(0, fields[1].size() - 1) + "[" + fields[1].back() + "]" : "*";
    patterns.push_back(fmt::format("{}{}:{}", fields[0], is_exact ? "" : "*", port));
  }
  return fmt::format("{}{}", list.find('^') < signs ? "^" : "", fmt::join(patterns, ","));
}

}  // namespace

Options::Options(const ncclConfig_t* config) {
  if (config != nullptr) {
    if (config->magic != config_magic) refuse("config was not made with NCCL_CONFIG_INITIALIZER");
    ncclConfig_t given{.blocking = config_undefined};
    std::memcpy(&given, config, std::min(config->size, sizeof given));
    if (given.blocking != config_undefined && given.blocking != 0 && given.blocking != 1)
      refuse("the config's blocking is {}, but must be 0 or 1", given.blocking);
    if (given.blocking != config_undefined) blocks = given.blocking == 1;
    if (given.netName != nullptr) network = lowered(given.netName);
    if (given.commName != nullptr)
      name.assign(given.commName, strnlen(given.commName, TUTTI_LABEL_MAX));
  }
  if (const auto forced = number("NCCL_COMM_BLOCKING"); forced == 0 || forced == 1)
    blocks = forced == 1;
  if (!variable("NCCL_NET").empty()) network = keyword("NCCL_NET");
}

Config::Config() {
  tutti_config* made = nullptr;
  check(abi().config_create(&made));
  config_.reset(made, abi().config_destroy);
}

Config Config::for_part(const Options& options) {
  Config config;
  if (!options.name.empty()) config.set("name", options.name);
  return config;
}

Config Config::for_init(const Options& options) {
  begin_log();
  Config config = for_part(options);
  // NCCL's API cannot tell a program that a sum lacks a rank.
  config.set("survive", "0");
  config.set("rejoin", "0");
  config.set("log", name_of(log_level()));
  config.set_from("NCCL_SOCKET_IFNAME", "interface", variable("NCCL_SOCKET_IFNAME"));
  const auto threads = number("NCCL_SOCKET_NTHREADS");
  const auto sockets = number("NCCL_NSOCKS_PERTHREAD");
  if (threads > 0 || sockets > 0) {
    const auto limited = [](long count) { return std::clamp(count, 1L, 16L); };
    config.set_from(
        "NCCL_SOCKET_NTHREADS and NCCL_NSOCKS_PERTHREAD", "connections",
        std::to_string(limited(limited(threads.value_or(1)) * limited(sockets.value_or(1)))));
  }
  config.choose_transports(options);
  config.choose_algorithm();
  config.set_up_verbs();
  return config;
}

void Config::set(const char* key, const std::string& value) const {
  check(abi().config_set(get(), key, value.c_str()));
}

void Config::set_from(const char* variable, const char* key, const std::string& value) const {
  std::string own = fmt::format("TUTTI_{}", key);
  std::ranges::transform(own, own.begin(), [](unsigned char one) { return std::toupper(one); });
  if (value.empty() || !nccl::variable(own.c_str()).empty()) return;
  if (abi().config_set(get(), key, value.c_str()) != TUTTI_OK)
    refuse("from {}: {}", variable, abi().last_error());
  log_once(Level::info, fmt::format("{}={}, from {}", key, value, variable));
}

void Config::choose_transports(const Options& options) const {
  std::array<char, 4096> usual{};
  check(abi().config_setting(get(), "transports", usual.data(), usual.size()));
  std::vector<std::string> transports = items(usual.data(), ',');
  std::vector<const char*> causes;
  const auto drop = [&](const char* transport, const char* cause) {
    std::erase(transports, transport);
    causes.push_back(cause);
  };
  for (const auto& [transport, name] : {std::pair("cuda_ipc", "NCCL_P2P_DISABLE"),
                                        {"shm", "NCCL_SHM_DISABLE"},
                                        {"verbs", "NCCL_IB_DISABLE"}}) {
    if (number(name).value_or(0) != 0) drop(transport, name);
  }
  if (options.network == "socket" || options.network == "ib") {
    drop(options.network == "ib" ? "tcp" : "verbs", "NCCL_NET");
  } else if (!options.network.empty()) {
    log_once(Level::warn, fmt::format("ignoring the network \"{}\": NCCL's plug-ins are not loaded",
                                      options.network));
  }
  if (causes.empty()) return;
  if (transports.empty()) refuse("{} leave no transport", fmt::join(causes, ", "));
  set_from(fmt::format("{}", fmt::join(causes, ", ")).c_str(), "transports",
           fmt::format("{}", fmt::join(transports, ",")));
}

// NCCL_ALGO is [LIST][;COLLECTIVE:LIST]... Programs pin allreduce to the tree so that a sum's bits
// do not depend on the size of its buffer, which `reproducible` promises.
void Config::choose_algorithm() const {
  constexpr std::string_view prefix = "allreduce:";
  std::string of_allreduce;
  for (const std::string& entry : items(keyword("NCCL_ALGO"), ';')) {
    if (entry.find(':') == entry.npos) of_allreduce = entry;
    if (entry.starts_with(prefix)) of_allreduce = entry.substr(prefix.size());
  }
  if (of_allreduce == "tree") set_from("NCCL_ALGO", "reproducible", "1");
  if (of_allreduce == "ring") set_from("NCCL_ALGO", "algorithm", "ring");
}

void Config::set_up_verbs() const {
  set_from("NCCL_IB_HCA", "verbs_devices", verbs_devices_of(variable("NCCL_IB_HCA")));
  // A negative number asks for the default.
  const auto pass = [&](const char* name, const char* key, std::optional<long> value) {
    if (value >= 0) set_from(name, key, std::to_string(*value));
  };
  for (const auto& [name, key] : {std::pair("NCCL_IB_GID_INDEX", "verbs_gid"),
                                  {"NCCL_IB_PKEY", "verbs_pkey"},
                                  {"NCCL_IB_TC", "verbs_traffic_class"},
                                  {"NCCL_IB_SL", "verbs_service_level"},
                                  {"NCCL_IB_MQP_RETRY_CNT", "verbs_connect_retries"}}) {
    pass(name, key, number(name));
  }
  // Jobs do set these two beyond what verbs can hold. For the timeout, NCCL says that means none.
  const auto timeout = number("NCCL_IB_TIMEOUT");
  const auto retries = number("NCCL_IB_RETRY_CNT");
  pass("NCCL_IB_TIMEOUT", "verbs_timeout", timeout > 31 ? 0 : timeout);
  pass("NCCL_IB_RETRY_CNT", "verbs_retries", retries > 7 ? 7 : retries);
}

}  // namespace tutti::nccl
