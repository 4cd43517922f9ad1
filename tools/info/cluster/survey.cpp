#include "tools/info/cluster/survey.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

namespace tutti::info::cluster {
namespace {

// Such as "01-04,07".
std::string fold_numbers(std::vector<std::string> numbers) {
  std::ranges::sort(numbers, {}, [](const std::string& its) { return std::pair(its.size(), its); });
  std::vector<std::string> runs;
  for (size_t first = 0, end = 1; end <= numbers.size(); ++end) {
    const std::string next =
        fmt::format("{:0{}}", std::stol(numbers[end - 1]) + 1, numbers[first].size());
    if (end < numbers.size() && numbers[end] == next) continue;
    runs.push_back(numbers[first] + (end - first > 1 ? "-" + numbers[end - 1] : ""));
    first = end;
  }
  return fmt::format("{}", fmt::join(runs, ","));
}

}  // namespace

Sample Pair::best() const {
  Sample best = samples.at(0);
  for (const Sample& sample : samples) {
    best.delay = std::min(best.delay, sample.delay);
    for (const int end : {0, 1}) best.rates[end] = std::max(best.rates[end], sample.rates[end]);
  }
  return best;
}

// Pairs with the same (a + b) mod n share no host. So if pairs come in that order, and each takes
// the first round in which both its hosts are free, n rounds are enough.
std::vector<std::vector<size_t>> schedule(const Survey& survey, std::vector<size_t> pairs) {
  const size_t hosts = survey.hosts.size();
  std::ranges::stable_sort(pairs, {}, [&](size_t index) {
    return (survey.pairs[index].hosts[0] + survey.pairs[index].hosts[1]) % hosts;
  });
  std::vector<std::vector<size_t>> rounds(hosts);
  std::vector<std::vector<char>> is_busy(hosts, std::vector<char>(hosts));
  for (const size_t index : pairs) {
    const auto [one, other] = survey.pairs[index].hosts;
    size_t round = 0;
    while (is_busy[round][one] || is_busy[round][other]) ++round;
    is_busy[round][one] = is_busy[round][other] = 1;
    rounds[round].push_back(index);
  }
  std::erase(rounds, std::vector<size_t>());
  return rounds;
}

double quantile(std::vector<double> values, double fraction) {
  std::ranges::sort(values);
  return values.at(std::min(size_t(fraction * double(values.size())), values.size() - 1));
}

std::string fold_names(std::span<const std::string> names) {
  constexpr const char* digits = "0123456789";
  constexpr size_t max_digits = 9;
  std::vector<std::string> items;
  // By what comes before and after a name's last number.
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> numbers;
  for (const std::string& name : names) {
    const size_t end = name.find_last_of(digits) + 1;
    const size_t begin = end == 0 ? 0 : name.find_last_not_of(digits, end - 1) + 1;
    if (end == 0 || end - begin > max_digits) {
      items.push_back(name);
    } else {
      numbers[{name.substr(0, begin), name.substr(end)}].push_back(name.substr(begin, end - begin));
    }
  }
  for (const auto& [around, its] : numbers) {
    const std::string middle = its.size() == 1 ? its[0] : "[" + fold_numbers(its) + "]";
    items.push_back(around.first + middle + around.second);
  }
  return fmt::format("{}", fmt::join(items, ","));
}

std::string format_delay(double seconds) {
  return seconds < 1e-3 ? fmt::format("{:.1f} us", seconds * 1e6)
                        : fmt::format("{:.1f} ms", seconds * 1e3);
}

std::string format_rate(double bytes_per_second) {
  const double bits = 8 * bytes_per_second;
  return bits < 1e9 ? fmt::format("{:.1f} Mbit/s", bits / 1e6)
                    : fmt::format("{:.1f} Gbit/s", bits / 1e9);
}

}  // namespace tutti::info::cluster
