// The words and numbers of options, hostfiles and variables, and errors about them.
#pragma once

#include <fmt/format.h>

#include <charconv>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace tutti::run {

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

// Tells the user, before the job starts, of something that was asked for and is not done.
inline void warn(std::string_view text) { fmt::print(stderr, "tutti-run: {}\n", text); }

inline std::string lower_case(std::string text) {
  for (char& letter : text) letter = std::tolower(static_cast<unsigned char>(letter));
  return text;
}

// Leaves out empty items.
inline std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> items;
  std::istringstream stream(text);
  for (std::string item; std::getline(stream, item, separator);) {
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

inline bool is_digits(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
}

// `what` completes "is not a".
template <typename Number>
Number parse_number(const std::string& text, std::string_view what, Number least, Number most) {
  Number number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  const bool in_range = number >= least && number <= most;  // false for NaN
  if (error != std::errc() || stop != end || !in_range) {
    refuse("{:?} is not a {} from {} to {}", text, what, least, most);
  }
  return number;
}

}  // namespace tutti::run
