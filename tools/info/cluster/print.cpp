#include "tools/info/cluster/print.hpp"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "lib/os/log.hpp"
#include "tools/info/table.hpp"

namespace tutti::info::cluster {
namespace {

using Json = nlohmann::ordered_json;

// Grows when a field goes or changes its meaning.
constexpr int json_version = 1;
constexpr size_t max_hosts_in_pairs = 8;
constexpr int max_lines_of_a_kind = 16;

std::string list_of(const auto& names) {
  return names.empty() ? "-" : fmt::format("{}", fmt::join(names, ","));
}

std::string counted(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::vector<Row> rows_of_pairs(const Survey& survey) {
  std::vector<Row> rows{{"from", "to", "transport", "interfaces", "delay", "rate", "rate back"}};
  for (const Pair& pair : survey.pairs) {
    const std::string near_end = list_of(pair.ports[0].names);
    const std::string far_end = list_of(pair.ports[1].names);
    Row& row = rows.emplace_back(
        Row{survey.hosts[pair.hosts[0]].name, survey.hosts[pair.hosts[1]].name,
            pair.transport.empty() ? "-" : pair.transport,
            near_end == far_end ? near_end : fmt::format("{} to {}", near_end, far_end)});
    if (pair.samples.empty()) {
      row.emplace_back("failed");
      continue;
    }
    const auto [delay, rates, spread] = pair.best();
    row.insert(row.end(), {format_delay(delay), format_rate(rates[0]), format_rate(rates[1])});
  }
  return rows;
}

std::vector<Row> rows_of_hosts(const Survey& survey) {
  struct Links {
    std::set<std::string> transports, ports;
    std::vector<double> delays, sent, received;
    int failed = 0;
  };
  std::vector<Links> links(survey.hosts.size());
  for (const Pair& pair : survey.pairs) {
    for (int end = 0; end < 2 && !pair.is_local(); ++end) {
      Links& its = links[pair.hosts[end]];
      if (!pair.transport.empty()) its.transports.insert(pair.transport);
      its.ports.insert(pair.ports[end].names.begin(), pair.ports[end].names.end());
      its.failed += pair.samples.empty() ? 1 : 0;
      if (pair.samples.empty()) continue;
      const auto [delay, rates, spread] = pair.best();
      its.delays.push_back(delay);
      its.sent.push_back(rates[end]);
      its.received.push_back(rates[1 - end]);
    }
  }
  std::vector<Row> rows{
      {"host", "transport", "interfaces", "failed", "delay", "sends", "receives", "lowest rate"}};
  for (size_t host = 0; host < links.size(); ++host) {
    const Links& its = links[host];
    Row& row = rows.emplace_back(Row{survey.hosts[host].name, list_of(its.transports),
                                     list_of(its.ports), std::to_string(its.failed)});
    if (its.delays.empty()) continue;
    row.insert(row.end(),
               {format_delay(quantile(its.delays, 0.5)), format_rate(quantile(its.sent, 0.5)),
                format_rate(quantile(its.received, 0.5)),
                format_rate(std::min(quantile(its.sent, 0), quantile(its.received, 0)))});
  }
  return rows;
}

std::string list_findings(std::span<const Finding> findings) {
  std::string text = findings.empty() ? "nothing stands out\n" : "";
  std::map<std::string, int> counts;
  size_t left_out = 0;
  for (const Finding& finding : findings) {
    if (++counts[finding.kind] > max_lines_of_a_kind) {
      ++left_out;
    } else {
      text += printable(finding.text) + "\n";
    }
  }
  return text + (left_out > 0 ? fmt::format("and {} more, which --json lists\n", left_out) : "");
}

Json json_of_hosts(const Survey& survey, std::span<const int> hosts) {
  Json names = Json::array();
  for (const int host : hosts) names.push_back(survey.hosts[host].name);
  return names;
}

Json json_of(const Survey& survey, const Pair& pair) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const bool has_failed = pair.samples.empty();
  return {{"hosts", json_of_hosts(survey, pair.hosts)},
          {"transport", or_null(pair.transport)},
          {"interfaces", Json::array({pair.ports[0].names, pair.ports[1].names})},
          {"mtus", Json::array({pair.ports[0].mtus, pair.ports[1].mtus})},
          {"delay_seconds", has_failed ? Json() : Json(pair.best().delay)},
          {"bytes_per_second", has_failed ? Json() : Json(pair.best().rates)},
          {"error", or_null(has_failed ? pair.problem : "")}};
}

Json json_of(const Survey& survey, const Finding& finding) {
  Json values = Json::array();
  for (const Variant& variant : finding.variants) {
    values.push_back({{"value", variant.value},
                      {"hosts", json_of_hosts(survey, variant.hosts)},
                      {"ranks", variant.ranks}});
  }
  return {{"kind", finding.kind},
          {"subject", finding.subject},
          {"hosts", json_of_hosts(survey, finding.hosts)},
          {"peers", json_of_hosts(survey, finding.peers)},
          {"values", values},
          {"text", finding.text}};
}

}  // namespace

std::string as_text(const Survey& survey, std::span<const Finding> findings, bool all_pairs) {
  std::string text = fmt::format("{} on {}\n\n", counted(survey.profiles.size(), "rank"),
                                 counted(survey.hosts.size(), "host"));
  if (survey.profiles.size() == 1) {
    text += "there is no pair to measure; start tutti-info cluster with a launcher\n";
  } else if (all_pairs || survey.hosts.size() <= max_hosts_in_pairs) {
    text += format_table(rows_of_pairs(survey));
  } else {
    text += format_table(rows_of_hosts(survey)) +
            "these are medians over each host's pairs, which --pairs lists\n";
  }
  if (const double factor = slow_factor(survey); factor > least_slow_factor) {
    text += fmt::format(
        "the figures are noisy, so a link counts as slow only if it is {:.2f} times worse\n",
        factor);
  }
  return text + "\n" + list_findings(findings);
}

std::string as_json(const Survey& survey, std::span<const Finding> findings) {
  Json json{{"version", json_version},
            {"slow_factor", slow_factor(survey)},
            {"hosts", Json::array()},
            {"pairs", Json::array()},
            {"findings", Json::array()}};
  for (const HostRanks& host : survey.hosts) {
    Json settings = Json::object();
    Json system = Json::object();
    for (const Property& property : survey.profiles[host.ranks.front()].properties)
      (property.is_setting ? settings : system)[property.name] = property.value;
    json["hosts"].push_back(
        {{"name", host.name}, {"ranks", host.ranks}, {"system", system}, {"settings", settings}});
  }
  for (const Pair& pair : survey.pairs) json["pairs"].push_back(json_of(survey, pair));
  for (const Finding& finding : findings) json["findings"].push_back(json_of(survey, finding));
  // A name or a setting need not be UTF-8.
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace tutti::info::cluster
