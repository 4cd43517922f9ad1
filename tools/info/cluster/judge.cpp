// Each aspect of a link, such as its rate, gives the link a score: how many times worse it is than
// the usual link of its transport. One rule then blames the bad scores on hosts or on links.
#include "tools/info/cluster/judge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <set>

#include "lib/os/clock.hpp"

namespace tutti::info::cluster {
namespace {

constexpr double bad_score = least_slow_factor;
constexpr double good_score = 1 / 0.8;
// Added to delays before they are compared, so that a few more switches make no link slow.
constexpr double delay_slack = 250e-6;

struct Score {
  size_t pair;
  int from;
  int to;
  double value;
  double usual = 0;  // The cost of the usual link.

  [[nodiscard]] bool is_bad() const { return value >= bad_score; }
};

struct Aspect {
  std::string kind;  // A finding's kind is this, and then "_host" or "_link".
  std::string subject;
  std::vector<Score> scores;
  std::function<std::string(const Score&)> describe;
};

std::string names_of(const Survey& survey, std::span<const int> hosts) {
  std::vector<std::string> names;
  for (const int host : hosts) names.push_back(survey.hosts[host].name);
  return fold_names(names);
}

// Scores each direction between hosts. `cost` is higher for a worse link. The usual cost is the
// median of the hosts' better links, since the median of all links would be slow as soon as one
// host of three is. It comes from first samples, so that further samples make no other pair slow.
std::vector<Score> score_costs(const Survey& survey, double (*cost)(const Sample&, int end)) {
  std::map<std::string, std::map<int, std::vector<double>>> costs;  // By transport and host.
  std::vector<Score> scores;
  for (size_t index = 0; index < survey.pairs.size(); ++index) {
    const Pair& pair = survey.pairs[index];
    if (pair.is_local() || pair.samples.empty()) continue;
    for (const int end : {0, 1}) {
      scores.push_back({index, pair.hosts[end], pair.hosts[1 - end], cost(pair.best(), end)});
      for (const int host : pair.hosts)
        costs[pair.transport][host].push_back(cost(pair.samples[0], end));
    }
  }
  std::map<std::string, double> usual;
  for (const auto& [transport, by_host] : costs) {
    std::vector<double> levels;
    for (const auto& [host, its] : by_host) levels.push_back(quantile(its, 0.25));
    usual[transport] = quantile(levels, 0.499);  // Of two middle values, the better one.
  }
  const double for_noise = bad_score / slow_factor(survey);
  for (Score& score : scores) {
    score.usual = usual[survey.pairs[score.pair].transport];
    score.value *= for_noise / score.usual;
  }
  return scores;
}

Aspect rates(const Survey& survey) {
  const auto cost = [](const Sample& sample, int end) { return 1 / sample.rates[end]; };
  return {"slow", "rate", score_costs(survey, cost), [&](const Score& score) {
            const Pair& pair = survey.pairs[score.pair];
            const int end = score.from == pair.hosts[0] ? 0 : 1;
            return fmt::format("{} from {} to {} and {} back, where {} is usual",
                               format_rate(pair.best().rates[end]), survey.hosts[score.from].name,
                               survey.hosts[score.to].name, format_rate(pair.best().rates[1 - end]),
                               format_rate(1 / score.usual));
          }};
}

Aspect delays(const Survey& survey) {
  const auto cost = [](const Sample& sample, int) { return sample.delay + delay_slack; };
  return {"slow", "delay", score_costs(survey, cost), [&](const Score& score) {
            return fmt::format("a delay of {} from {} to {}, where {} is usual",
                               format_delay(survey.pairs[score.pair].best().delay),
                               survey.hosts[score.from].name, survey.hosts[score.to].name,
                               format_delay(score.usual - delay_slack));
          }};
}

// For an aspect in which a pair is either good or bad. `is_bad` gives nothing for one that is
// neither.
std::vector<Score> score_pairs(const Survey& survey,
                               const std::function<std::optional<bool>(const Pair&)>& is_bad) {
  std::vector<Score> scores;
  for (size_t index = 0; index < survey.pairs.size(); ++index) {
    const auto [one, other] = survey.pairs[index].hosts;
    const std::optional<bool> verdict = is_bad(survey.pairs[index]);
    if (!verdict) continue;
    scores.push_back({index, one, other, *verdict ? forever : 1});
    scores.push_back({index, other, one, *verdict ? forever : 1});
  }
  return scores;
}

Aspect failures(const Survey& survey) {
  return {"failed", "connection",
          score_pairs(survey, [](const Pair& pair) { return pair.samples.empty(); }),
          [&](const Score& score) { return survey.pairs[score.pair].problem; }};
}

// A pair is bad if it has fallen back, or if it uses TCP where other pairs have something better.
Aspect fallbacks(const Survey& survey) {
  std::map<bool, std::string> better;  // Within hosts, and between them.
  for (const Pair& pair : survey.pairs) {
    if (!pair.samples.empty() && pair.transport != "tcp") better[pair.is_local()] = pair.transport;
  }
  const auto is_bad = [&](const Pair& pair) -> std::optional<bool> {
    if (pair.samples.empty()) return std::nullopt;
    return !pair.fallback.empty() || (pair.transport == "tcp" && better.contains(pair.is_local()));
  };
  return {"slow", "transport", score_pairs(survey, is_bad), [&survey, better](const Score& score) {
            const Pair& pair = survey.pairs[score.pair];
            return pair.fallback.empty()
                       ? fmt::format("over tcp, where others use {}", better.at(pair.is_local()))
                       : fmt::format("over {}, because {}", pair.transport, pair.fallback);
          }};
}

// `scores` are those of all that one host sends, or of all that it receives. A single good link
// shows that the host is not the cause.
bool is_hosts_fault(std::span<const Score> scores) {
  return scores.size() >= 2 &&
         2 * std::ranges::count_if(scores, &Score::is_bad) > std::ssize(scores) &&
         std::ranges::min(scores, {}, &Score::value).value > good_score;
}

void blame(const Survey& survey, const Aspect& aspect, std::vector<Finding>& findings) {
  const size_t count = survey.hosts.size();
  std::vector<std::vector<Score>> sent(count);
  std::vector<std::vector<Score>> received(count);
  for (const Score& score : aspect.scores) {
    if (score.from == score.to) continue;
    sent[score.from].push_back(score);
    received[score.to].push_back(score);
  }
  // The text quotes the worst score of a pair that was tried.
  const auto add = [&](std::vector<int> hosts, std::vector<int> peers, std::span<const Score> its) {
    const auto order = [&](const Score& one) {
      return std::pair(!survey.pairs[one.pair].was_tried, -one.value);
    };
    const std::string where =
        peers.empty() ? "host " + names_of(survey, hosts)
        : peers == hosts
            ? "link within " + names_of(survey, hosts)
            : fmt::format("link{} between {} and {}", hosts.size() * peers.size() > 1 ? "s" : "",
                          names_of(survey, hosts), names_of(survey, peers));
    findings.push_back({aspect.kind + (peers.empty() ? "_host" : "_link"), aspect.subject,
                        fmt::format("{} {}: {}", aspect.kind, where,
                                    aspect.describe(std::ranges::min(its, {}, order))),
                        std::move(hosts), std::move(peers)});
  };

  std::vector<bool> sends_badly(count);
  std::vector<bool> receives_badly(count);
  for (int host = 0; host < int(count); ++host) {
    std::vector<Score> its;
    sends_badly[host] = is_hosts_fault(sent[host]);
    receives_badly[host] = is_hosts_fault(received[host]);
    if (sends_badly[host]) its = sent[host];
    if (receives_badly[host]) std::ranges::copy(received[host], std::back_inserter(its));
    if (!its.empty()) add({host}, {}, its);
  }

  // The other bad scores, by both of their hosts.
  std::map<int, std::map<int, std::vector<Score>>> left;
  for (const Score& score : aspect.scores) {
    const bool is_explained =
        score.from != score.to && (sends_badly[score.from] || receives_badly[score.to]);
    if (!score.is_bad() || is_explained) continue;
    left[score.from][score.to].push_back(score);
    left[score.to][score.from].push_back(score);
  }
  for (auto& [host, links] : left) {
    if (const auto within = links.extract(host)) add({host}, {host}, within.mapped());
  }
  // Hosts that have the same bad peers make one finding, as the hosts of a rack do.
  std::map<std::vector<int>, std::vector<int>> hosts_by_peers;
  for (const auto& [host, links] : left) {
    const auto peers = std::views::keys(links);
    hosts_by_peers[{peers.begin(), peers.end()}].push_back(host);
  }
  std::vector<std::pair<std::vector<int>, std::vector<int>>> groups(hosts_by_peers.begin(),
                                                                    hosts_by_peers.end());
  std::ranges::sort(groups, {}, [](const auto& group) {
    return std::pair(-std::ssize(group.first), group.second.front());
  });
  std::set<int> covered;
  for (auto& [peers, hosts] : groups) {
    std::erase_if(peers, [&](int peer) { return covered.contains(peer); });
    covered.insert(hosts.begin(), hosts.end());
    std::vector<Score> its;
    for (const int host : hosts) {
      for (const int peer : peers) std::ranges::copy(left[host][peer], std::back_inserter(its));
    }
    if (!its.empty()) add(hosts, peers, its);
  }
}

// The ranks that have each value.
using Holders = std::map<std::string, std::set<int>>;

std::vector<Variant> variants_of(const Survey& survey, const Holders& holders) {
  std::vector<Variant> variants;
  for (const auto& [value, ranks] : holders) {
    Variant& variant = variants.emplace_back(Variant{value, {}, {ranks.begin(), ranks.end()}});
    for (int host = 0; host < std::ssize(survey.hosts); ++host) {
      const auto holds = [&variant](int rank) {
        return std::ranges::binary_search(variant.ranks, rank);
      };
      if (std::ranges::any_of(survey.hosts[host].ranks, holds)) variant.hosts.push_back(host);
    }
  }
  std::ranges::sort(variants, {}, [](const Variant& one) {
    return std::pair(-std::ssize(one.ranks), one.ranks.front());
  });
  return variants;
}

// Names the ranks too, unless they are all the ranks of their hosts.
std::string holders_of(const Survey& survey, const Variant& variant) {
  size_t all = 0;
  for (const int host : variant.hosts) all += survey.hosts[host].ranks.size();
  std::string text = names_of(survey, variant.hosts);
  if (all == variant.ranks.size()) return text;
  std::vector<std::string> ranks;
  for (const int rank : variant.ranks) ranks.push_back(std::to_string(rank));
  return fmt::format("{} (rank{} {})", text, ranks.size() > 1 ? "s" : "", fold_names(ranks));
}

void find_errors(const Survey& survey, std::vector<Finding>& findings) {
  Holders holders;
  for (int rank = 0; rank < std::ssize(survey.profiles); ++rank) {
    for (const std::string& error : survey.profiles[rank].errors) holders[error].insert(rank);
  }
  for (const Variant& variant : variants_of(survey, holders)) {
    findings.push_back({"error", "",
                        fmt::format("error on {}: {}", holders_of(survey, variant), variant.value),
                        variant.hosts});
  }
}

// A host has an MTU for each transport: those of all the ports by which it reaches other hosts.
void add_mtus(const Survey& survey, std::map<std::string, Holders>& holders) {
  std::map<std::pair<std::string, int>, std::set<int>> mtus;
  for (const Pair& pair : survey.pairs) {
    for (const int end : {0, 1}) {
      for (const int mtu : pair.ports[end].mtus) {
        if (!pair.is_local()) mtus[{pair.transport, pair.hosts[end]}].insert(mtu);
      }
    }
  }
  for (const auto& [where, its] : mtus) {
    const std::vector<int>& ranks = survey.hosts[where.second].ranks;
    holders["MTU for " + where.first][fmt::format("{}", fmt::join(its, ","))].insert(ranks.begin(),
                                                                                     ranks.end());
  }
}

void find_differences(const Survey& survey, std::vector<Finding>& findings) {
  constexpr size_t max_quoted = 4;
  std::map<std::string, Holders> holders;
  std::map<std::string, Property> properties;
  for (int rank = 0; rank < std::ssize(survey.profiles); ++rank) {
    for (const Property& property : survey.profiles[rank].properties) {
      holders[property.name][property.value].insert(rank);
      properties.try_emplace(property.name, property);
    }
  }
  add_mtus(survey, holders);
  for (const auto& [name, its] : holders) {
    if (its.size() < 2) continue;
    const Property& property = properties[name];
    std::vector<Variant> variants = variants_of(survey, its);
    std::vector<std::string> quoted;
    std::set<int> odd_hosts;
    for (const Variant& variant : variants) {
      if (!quoted.empty()) odd_hosts.insert(variant.hosts.begin(), variant.hosts.end());
      if (quoted.size() == max_quoted) continue;
      quoted.push_back(fmt::format("{} on {}", variant.value.empty() ? "none" : variant.value,
                                   holders_of(survey, variant)));
    }
    if (its.size() > max_quoted) quoted.push_back(fmt::format("{} more", its.size() - max_quoted));
    findings.push_back(
        {.kind = property.is_setting ? "setting_differs" : "system_differs",
         .subject = name,
         .text = fmt::format("{}{} differs{}: {}", property.is_setting ? "the setting " : "", name,
                             property.must_agree ? ", so init fails" : "", fmt::join(quoted, "; ")),
         .hosts = {odd_hosts.begin(), odd_hosts.end()},
         .variants = std::move(variants)});
  }
}

}  // namespace

std::vector<Finding> judge(const Survey& survey) {
  std::vector<Finding> findings;
  find_errors(survey, findings);
  for (const auto aspect : {failures, fallbacks, rates, delays})
    blame(survey, aspect(survey), findings);
  find_differences(survey, findings);
  return findings;
}

// A rate may be off by the spread of its bursts, and so may the usual rate.
double slow_factor(const Survey& survey) {
  constexpr double most = 8;
  std::vector<double> spreads;
  for (const Pair& pair : survey.pairs) {
    if (!pair.is_local() && !pair.samples.empty()) spreads.push_back(pair.samples[0].spread);
  }
  const double spread = spreads.empty() ? 1 : quantile(spreads, 0.5);
  return std::clamp(spread * spread, least_slow_factor, most);
}

std::vector<size_t> find_slow_pairs(const Survey& survey) {
  std::set<size_t> pairs;
  for (const auto aspect : {rates, delays}) {
    for (const Score& score : aspect(survey).scores) {
      if (score.is_bad()) pairs.insert(score.pair);
    }
  }
  return {pairs.begin(), pairs.end()};
}

std::map<int, std::string> find_hopeless_hosts(const Survey& survey) {
  constexpr size_t max_failures = 3;
  std::vector<char> works(survey.hosts.size());
  for (const Pair& pair : survey.pairs) {
    if (!pair.is_local() && !pair.samples.empty()) works[pair.hosts[0]] = works[pair.hosts[1]] = 1;
  }
  std::map<int, std::vector<const Pair*>> failed;
  for (const Pair& pair : survey.pairs) {
    if (!pair.was_tried || works[pair.hosts[0]] == works[pair.hosts[1]]) continue;
    failed[pair.hosts[works[pair.hosts[0]]]].push_back(&pair);
  }
  std::map<int, std::string> hopeless;
  for (const auto& [host, pairs] : failed) {
    if (pairs.size() >= max_failures) hopeless[host] = pairs.front()->problem;
  }
  return hopeless;
}

}  // namespace tutti::info::cluster
