// The file that a perf program writes for its --json flag.
#pragma once

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>

namespace tutti::perf {

using Json = nlohmann::ordered_json;

// Throws if the file cannot be written.
inline void write_json_file(const std::string& path, const Json& content) {
  std::ofstream file(path);
  file << content.dump(1, ' ', false, Json::error_handler_t::replace) << '\n' << std::flush;
  if (!file) throw fmt::system_error(errno, "cannot write {}", path);
}

}  // namespace tutti::perf
