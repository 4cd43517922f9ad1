// Host lists, hostfiles and placement.
#include "tools/run/hostfile.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "tools/run/connect.hpp"

namespace tutti::run {
namespace {

constexpr size_t max_file_bytes = 1 << 26;
constexpr std::string_view spaces = " \t\r\n";

template <typename... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> text, Arguments&&... arguments) {
  throw std::runtime_error(fmt::format(text, std::forward<Arguments>(arguments)...));
}

// Runs `action`, and puts `place` before the text of any error.
template <typename Action>
auto at(const std::string& place, Action action) {
  try {
    return action();
  } catch (const std::exception& error) {
    refuse("{}: {}", place, error.what());
  }
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = std::tolower(static_cast<unsigned char>(letter));
  return text;
}

int parse_count(const std::string& text) {
  int count = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, count);
  if (error != std::errc() || stop != end || count < 0 || count > max_ranks) {
    refuse("{:?} is not a number of ranks", text);
  }
  return count;
}

bool is_ipv6(const std::string& text) {
  in6_addr address;
  return inet_pton(AF_INET6, text.substr(0, text.find('%')).c_str(), &address) == 1;
}

// ssh would take a leading dash for an option, and may hand the name to a shell in a ProxyCommand.
std::string checked_name(const std::string& name) {
  const std::string host = name.substr(name.rfind('@') + 1);
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("._-+@:%").find(letter) != std::string::npos;
  };
  if (host.empty() || host[0] == '-' || name[0] == '-' || name[0] == '@' ||
      !std::ranges::all_of(name, is_plain) ||
      (host.find(':') != std::string::npos && !is_ipv6(host))) {
    refuse("{:?} is not a host's name or address", name);
  }
  return name;
}

// "[user@]host[:count]", where an IPv6 address needs brackets before a count.
std::pair<std::string, std::optional<int>> split_count(std::string word) {
  const size_t host = word.rfind('@') + 1;
  const size_t colon = word.rfind(':');
  std::optional<int> count;
  if (colon != std::string::npos && !word.ends_with(']') && !is_ipv6(word.substr(host))) {
    count = parse_count(word.substr(colon + 1));
    word.resize(colon);
  }
  if (word.find('[') == host && word.ends_with(']')) word.erase(host, 1).pop_back();
  return {word, count};
}

// The words of a line; spaces around = and a count's colon do not separate words.
std::vector<std::string> split_words(const std::string& line) {
  std::vector<std::string> words;
  std::istringstream stream(line);
  for (std::string word; stream >> word;) {
    const bool continues = !words.empty() && (words.back().ends_with('=') || word[0] == '=' ||
                                              words.back().ends_with(':') || word[0] == ':');
    if (!continues) words.emplace_back();
    words.back() += word;
  }
  return words;
}

HostEntry parse_entry(const std::vector<std::string>& words) {
  auto [name, slots] = split_count(words[0]);
  HostEntry entry;
  for (const std::string& word : std::span(words).subspan(1)) {
    const size_t equals = word.find('=');
    const std::string key = equals == std::string::npos ? "" : lower_case(word.substr(0, equals));
    const std::string value = word.substr(equals + 1);
    if (key == "slots" || key == "count" || key == "cpu") {
      if (slots) refuse("the number of ranks is given twice");
      slots = parse_count(value);
    } else if (key == "max_slots" || key == "max-slots") {
      entry.max_slots = parse_count(value);
    } else if (key == "user" || key == "username") {
      name = fmt::format("{}@{}", value, name);
    } else if (key == "ifhn") {
      entry.address = checked_name(value);
    } else {
      refuse("{:?} is none of slots=N, max_slots=N, user=NAME and ifhn=ADDRESS", word);
    }
  }
  entry.name = checked_name(name);
  entry.slots = slots.value_or(entry.max_slots < max_ranks ? entry.max_slots : 1);
  if (entry.slots > entry.max_slots) refuse("slots exceeds max_slots");
  return entry;
}

HostList parse_lines(const std::string& text) {
  HostList list;
  std::istringstream lines(text);
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    const std::vector<std::string> words = split_words(line.substr(0, line.find('#')));
    if (words.empty()) continue;
    list.entries.push_back(at(fmt::format("line {}", number), [&] { return parse_entry(words); }));
  }
  return list;
}

// An array with {"ssh": name, "ips": [address, ...]} for each rank, alone or as "hosts" beside
// "envs".
HostList parse_json(const std::string& text) {
  const nlohmann::json root = nlohmann::json::parse(text, nullptr, true, /*ignore_comments=*/true);
  const nlohmann::json& hosts = root.is_object() ? root.at("hosts") : root;
  HostList list;
  if (root.is_object()) list.variables = root.value("envs", list.variables);
  if (!hosts.is_array()) refuse("\"hosts\" is not an array");
  for (const nlohmann::json& host : hosts) {
    at(fmt::format("entry {}", list.entries.size() + 1), [&] {
      if (!host.contains("ssh")) refuse(R"(expected {{"ssh": "NAME", "ips": ["ADDRESS"]}})");
      const auto addresses = host.value("ips", std::vector<std::string>());
      list.entries.push_back({.name = checked_name(host["ssh"].get<std::string>()),
                              .address = addresses.empty() ? "" : checked_name(addresses[0])});
    });
  }
  return list;
}

bool is_json(const std::string& text) {
  const size_t first = text.find_first_not_of(spaces);
  if (first == std::string::npos) return false;
  // A line may begin with a bracket too, round an IPv6 address.
  return text[first] == '{' || text[first] == '/' ||
         (text[first] == '[' && !is_ipv6(text.substr(first + 1, text.find(']') - first - 1)));
}

std::string read_text(const std::string& path) {
  std::ifstream file(path);
  std::string text;
  for (char letter = 0; text.size() <= max_file_bytes && file.get(letter);) {
    text += letter == '\r' && file.peek() != '\n' ? '\n' : letter;
  }
  if (text.size() > max_file_bytes) refuse("the file is too large to be a hostfile");
  if (!file.eof()) throw std::system_error(errno, std::generic_category());
  if (text.find('\0') != std::string::npos) refuse("the file is not UTF-8 text");
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text;
}

// Entries without a slot are those of hosts that are to stay idle.
HostList without_idle(HostList list) {
  std::erase_if(list.entries, [](const HostEntry& entry) { return entry.slots == 0; });
  if (list.entries.empty()) refuse("there is no host to run on");
  return list;
}

}  // namespace

HostList parse_hosts(const std::string& text) {
  return at("--hosts", [&] {
    HostList list;
    std::istringstream items(text);
    for (std::string item; std::getline(items, item, ',');) {
      const std::vector<std::string> words = split_words(item);
      if (!words.empty()) list.entries.push_back(parse_entry(words));
    }
    return without_idle(list);
  });
}

HostList read_hostfile(const std::string& path) {
  return at(path, [&] {
    const std::string text = read_text(path);
    return without_idle(is_json(text) ? parse_json(text) : parse_lines(text));
  });
}

std::vector<Host> place_ranks(const std::vector<HostEntry>& entries, std::optional<int> size) {
  int64_t slots = 0, room = 0;
  for (const HostEntry& entry : entries) {
    slots += entry.slots;
    room += entry.max_slots;
  }
  const int64_t ranks = size ? *size : slots;
  if (ranks > max_ranks) refuse("{} ranks are more than the limit of {}", ranks, max_ranks);
  if (ranks > room) refuse("-n {} is more than the {} ranks that max_slots allows", ranks, room);

  std::vector<Host> hosts;
  std::map<std::string, size_t> index_of;
  std::vector<int> placed(entries.size());
  for (int rank = 0, turn = 0; rank < ranks; turn = (turn + 1) % entries.size()) {
    const HostEntry& entry = entries[turn];
    const std::string key = is_this_host(entry.name) ? "" : lower_case(entry.name);
    const auto [found, is_new] = index_of.try_emplace(key, hosts.size());
    if (is_new) hosts.push_back({entry.name});
    for (int i = 0; i < entry.slots && rank < ranks && placed[turn] < entry.max_slots; ++i) {
      hosts[found->second].ranks.push_back(rank++);
      ++placed[turn];
    }
  }
  return hosts;
}

}  // namespace tutti::run
