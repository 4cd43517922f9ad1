#include "lib/settings/tuning.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "lib/os/hash.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

using Json = nlohmann::ordered_json;

constexpr int tuning_version = 1;
constexpr size_t max_tuning_bytes = 16 << 10;

bool same_name(std::string_view one, std::string_view other) {
  return std::ranges::equal(one, other, [](unsigned char a, unsigned char b) {
    return std::tolower(a) == std::tolower(b);
  });
}

Json parse_tuning(const std::string& path) {
  std::ifstream file(path);
  std::string text(max_tuning_bytes + 1, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (text.size() > max_tuning_bytes) refuse("the tuning file {} is longer than 16 KiB", path);
  if (!file.eof()) refuse("cannot read the tuning file {}: {}", path, std::strerror(errno));
  try {
    return Json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    refuse("the tuning file {} is not JSON: {}", path, error.what());
  }
}

}  // namespace

Costs read_tuning(const std::string& path) {
  const Json json = parse_tuning(path);
  const auto is_version = [](const auto& entry) { return same_name(entry.key(), "version"); };
  const auto entries = json.items();
  const auto version = std::find_if(entries.begin(), entries.end(), is_version);
  if (version == entries.end() || version.value() != tuning_version) {
    refuse("the tuning file {} must have \"version\": {}; run tutti-tune again", path,
           tuning_version);
  }

  Costs costs;
  const auto fields = fields_of(costs);
  for (const auto& entry : entries) {
    if (is_version(entry)) continue;
    const auto field = std::ranges::find_if(
        fields, [&](const CostField& known) { return same_name(known.name, entry.key()); });
    if (field == fields.end())
      refuse("the tuning file {} has the unknown key \"{}\"", path, entry.key());
    if (!entry.value().is_number() || entry.value() <= 0) {
      refuse("in the tuning file {}, {} must be a positive number", path, field->name);
    }
    *field->value = entry.value();
  }
  return costs;
}

std::string tuning_text(Costs costs) {
  Json json{{"version", tuning_version}};
  for (const CostField& field : fields_of(costs)) json[std::string(field.name)] = *field.value;
  return json.dump(2) + "\n";
}

std::string fingerprint(Costs costs) {
  uint64_t hash = 0;
  for (const CostField& field : fields_of(costs)) {
    hash = mix(hash, std::bit_cast<uint64_t>(*field.value));
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace tutti
