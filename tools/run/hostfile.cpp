// Host lists and hostfiles.
#include "tools/run/hostfile.hpp"

#include <arpa/inet.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <span>

#include "tools/run/text.hpp"

namespace tutti::run {
namespace {

constexpr size_t max_file_bytes = 1 << 24;

int parse_count(const std::string& text) {
  return parse_number(text, "number of ranks", 0, max_ranks);
}

// Without the user, and in the form in which names are compared.
std::string host_of(const std::string& name) {
  return lower_case(name.substr(name.rfind('@') + 1));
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
  if (name.starts_with('+')) refuse("{:?}: give the host's name in place of a relative one", name);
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
    if (colon + 1 < word.size()) count = parse_count(word.substr(colon + 1));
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

// Open MPI takes a line of a rankfile, "rank 0=a slot=1", as one slot on its host. Grid Engine
// follows a host and its slots with a queue and a range of processors.
std::vector<std::string> without_other_columns(std::vector<std::string> words) {
  if (words.size() < 2) return words;
  const size_t equals = words[1].find('=');
  if (words[0] == "rank" && equals != std::string::npos && is_digits(words[1].substr(0, equals))) {
    words[1].erase(0, equals + 1);
    words.erase(words.begin());
    std::erase_if(words, [](const std::string& word) { return word.starts_with("slot="); });
  } else if (is_digits(words[1]) && words.size() <= 4 &&
             std::ranges::none_of(words, [](auto& word) { return word.find('=') != word.npos; })) {
    words.resize(2);
  }
  return words;
}

// Adds to `ignored` the words that Open MPI or MPICH accept, and that mean nothing here.
HostEntry parse_entry(const std::vector<std::string>& words, std::set<std::string>& ignored) {
  static const std::set<std::string> slots_keys{"slots", "count", "cpu", "np"},
      max_keys{"max_slots", "slots_max", "max_count", "count_max", "max_cpu", "cpu_max"},
      user_keys{"user", "username", "user_name"};
  auto [name, slots] = split_count(words[0]);
  HostEntry entry;
  for (const std::string& word : std::span(words).subspan(1)) {
    const size_t equals = word.find('=');
    std::string key = equals == std::string::npos ? "" : lower_case(word.substr(0, equals));
    std::ranges::replace(key, '-', '_');
    const std::string value = word.substr(equals + 1);
    if (slots_keys.contains(key) || (is_digits(word) && !slots)) {
      if (slots) refuse("the number of ranks is given twice");
      slots = parse_count(value);
    } else if (max_keys.contains(key)) {
      entry.max_slots = parse_count(value);
    } else if (user_keys.contains(key)) {
      name = fmt::format("{}@{}", value, name.substr(name.rfind('@') + 1));
    } else if (key == "port") {
      entry.port = parse_number(value, "port", 1, 65535);
    } else if (key == "ifhn") {
      entry.address = checked_name(value);
    } else if (key == "binding" || equals == std::string::npos) {
      ignored.insert(key.empty() ? word : "binding=");
    } else {
      refuse("{:?} is none of slots=N, max_slots=N, user=NAME, port=N and ifhn=ADDRESS", word);
    }
  }
  entry.name = checked_name(name);
  entry.slots = slots.value_or(entry.max_slots < max_ranks ? entry.max_slots : 1);
  if (entry.slots > entry.max_slots) refuse("slots exceeds max_slots");
  return entry;
}

// Takes out #, // and /* */ comments. The lines keep their numbers.
std::string without_comments(std::string_view text) {
  std::string rest;
  while (!text.empty()) {
    size_t length = 1;
    if (text.starts_with('#') || text.starts_with("//")) {
      length = std::min(text.find('\n'), text.size());
    } else if (text.starts_with("/*")) {
      length = std::min(text.find("*/", 2), text.size() - 2) + 2;
      rest += ' ' + std::string(std::ranges::count(text.substr(0, length), '\n'), '\n');
    } else {
      rest += text[0];
    }
    text.remove_prefix(length);
  }
  return rest;
}

HostList parse_lines(const std::string& path, const std::string& text) {
  HostList list;
  std::set<std::string> excluded, ignored;
  std::istringstream lines(text);
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    const std::vector<std::string> words = without_other_columns(split_words(line));
    if (words.empty()) continue;
    if (words[0].starts_with('^')) {
      excluded.insert(host_of(words[0].substr(1)));
      continue;
    }
    list.entries.push_back(
        at(fmt::format("line {}", number), [&] { return parse_entry(words, ignored); }));
  }
  std::erase_if(list.entries,
                [&](const HostEntry& entry) { return excluded.contains(host_of(entry.name)); });
  if (!ignored.empty()) warn(fmt::format("{}: ignoring {:?}", path, fmt::join(ignored, ", ")));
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
  const size_t first = text.find_first_not_of(" \t\n");
  if (first == std::string::npos) return false;
  // A line may begin with a bracket too, round an IPv6 address.
  return text[first] == '{' ||
         (text[first] == '[' && !is_ipv6(text.substr(first + 1, text.find(']') - first - 1)));
}

std::string from_utf16(std::string bytes) {
  std::string text(2 * bytes.size(), '\0');
  char *in = bytes.data(), *out = text.data();
  size_t in_left = bytes.size(), out_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) refuse("save the file as UTF-8");
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0) refuse("the file begins as UTF-16 text, but is not");
  return text.substr(0, text.size() - out_left);
}

// Makes plain what editors and web pages leave in a file: other line ends and spaces, and
// characters that have no width.
std::string plain_text(std::string_view text) {
  constexpr auto replacements =
      std::to_array<std::pair<std::string_view, std::string_view>>({{"\r\n", "\n"},
                                                                    {"\r", "\n"},
                                                                    {"\u00a0", " "},
                                                                    {"\u2009", " "},
                                                                    {"\u202f", " "},
                                                                    {"\u3000", " "},
                                                                    {"\u200b", ""},
                                                                    {"\ufeff", ""},
                                                                    {"\x1a", ""}});
  std::string plain;
  while (!text.empty()) {
    const auto* found = replacements.end();
    if (std::isprint(static_cast<unsigned char>(text[0])) == 0) {
      found = std::ranges::find_if(replacements,
                                   [&](const auto& pair) { return text.starts_with(pair.first); });
    }
    plain += found == replacements.end() ? text.substr(0, 1) : found->second;
    text.remove_prefix(found == replacements.end() ? 1 : found->first.size());
  }
  return plain;
}

std::string read_text(const std::string& path) {
  std::ifstream file(path);
  std::string text;
  for (std::array<char, 1 << 16> block; file && text.size() <= max_file_bytes;) {
    text.append(block.data(), file.read(block.data(), block.size()).gcount());
  }
  if (text.size() > max_file_bytes) refuse("the file is too large to be a hostfile");
  if (!file.eof()) throw std::system_error(errno, std::generic_category());
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) text = from_utf16(text);
  if (text.find('\0') != std::string::npos) refuse("the file is not text; save it as UTF-8");
  return plain_text(text);
}

// Entries without a slot are those of hosts that are to stay idle.
HostList without_idle(HostList list) {
  std::erase_if(list.entries, [](const HostEntry& entry) { return entry.slots == 0; });
  if (list.entries.empty()) refuse("there is no host to run on");
  return list;
}

}  // namespace

HostList parse_hosts(const std::string& text) {
  HostList list;
  std::set<std::string> ignored;
  for (const std::string& item : split(text, ',')) {
    const std::vector<std::string> words = split_words(item);
    if (!words.empty()) list.entries.push_back(parse_entry(words, ignored));
  }
  if (!ignored.empty()) refuse("put a comma before {:?}", *ignored.begin());
  return without_idle(list);
}

HostList read_hostfile(const std::string& path) {
  return at(path, [&] {
    const std::string text = read_text(path), lines = without_comments(text);
    return without_idle(is_json(lines) ? parse_json(text) : parse_lines(path, lines));
  });
}

HostList select_hosts(HostList list, const HostList& wanted) {
  std::vector<HostEntry> selected;
  for (const HostEntry& choice : wanted.entries) {
    const auto found =
        std::ranges::find(list.entries, host_of(choice.name),
                          [](const HostEntry& entry) { return host_of(entry.name); });
    if (found == list.entries.end())
      refuse("--host names {}, and the hostfile does not", choice.name);
    selected.push_back(*found);
    selected.back().slots = std::min(choice.slots, found->max_slots);
  }
  list.entries = selected;
  return list;
}

}  // namespace tutti::run
