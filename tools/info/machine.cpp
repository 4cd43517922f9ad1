#include "tools/info/machine.hpp"

#include <fmt/format.h>

#include "lib/control/transports.hpp"
#include "lib/topology/topology.hpp"
#include "tools/info/table.hpp"

namespace tutti::info {
namespace {

Row describe_place(const Topology& topology, std::string name, const CpuMask& cpus) {
  const auto number = [](int value) { return value < 0 ? "-" : std::to_string(value); };
  const Position position = topology.position_of(cpus);
  Row row{std::move(name), number(position.numa), number(position.cache)};
  for (const DeviceKind kind : {DeviceKind::network, DeviceKind::rdma, DeviceKind::gpu}) {
    const std::vector<std::string> devices = topology.nearest(kind, cpus);
    row.push_back(devices.empty() ? "-" : fmt::format("{}", fmt::join(devices, ",")));
  }
  return row;
}

}  // namespace

void print_topology() {
  const Topology topology(Topology::Detail::devices);
  std::vector<Row> rows{{"CPUs", "NUMA node", "cache", "network", "RDMA", "GPU"}};
  for (const Topology::Domain& domain : topology.domains()) {
    rows.push_back(describe_place(topology, describe_cpus(domain.cpus), domain.cpus));
  }
  const CpuMask own = allowed_cpus();
  rows.push_back(describe_place(topology, describe_cpus(own) + " (this process)", own));
  print_table(rows);
}

void print_transports(const Settings& settings) {
  std::vector<Row> rows{{"transport", "state"}};
  for (const TransportReport& report : survey_transports(settings)) {
    const char* usable = report.allowed ? "usable" : "usable, but not in the setting transports";
    rows.push_back({report.name, report.problem.empty() ? usable : "unusable: " + report.problem});
    for (const std::string& detail : report.details) rows.push_back({"", detail});
  }
  print_table(rows);
}

void print_settings(const Settings& settings) {
  std::vector<Row> rows{{"setting", "value", "from"}};
  for (const Setting& setting : setting_table()) {
    const auto text = settings.texts.find(setting.key);
    Row& row = rows.emplace_back(Row{std::string(setting.key), "-"});
    if (text == settings.texts.end()) continue;
    row.back() = setting.confidential ? "(hidden)" : text->second;
    const char* given = std::getenv(variable_of(setting).c_str());
    row.push_back(given != nullptr && *given != 0 ? variable_of(setting) : "default");
  }
  print_table(rows);
}

void print_settings_reference() {
  fmt::print("| key | default | meaning |\n|---|---|---|\n");
  for (const Setting& setting : setting_table()) {
    fmt::print("| `{}` | {} | {} |\n", setting.key,
               setting.fallback.empty() ? "not set" : fmt::format("`{}`", setting.fallback),
               setting.meaning);
  }
}

}  // namespace tutti::info
