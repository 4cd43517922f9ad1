#include "lib/communicator/split.hpp"

#include <fmt/format.h>

namespace tutti {
namespace {

constexpr std::string_view split_label = "split";

// What each rank contributes to the allgather of a split.
struct SplitEntry {
  uint64_t nonce;  // Never 0, which is what a lost rank's block holds.
  double silence_in_shrink;
  int32_t color;
  int32_t key;
  int32_t rank;
  bool survives;
  std::array<char, 171> settings;  // The settings that a part must agree on.

  [[nodiscard]] std::string_view settings_text() const {
    return {settings.data(), strnlen(settings.data(), settings.size())};
  }
};

Operation collective(const Communicator& parent, Collective kind, size_t bytes = 0) {
  return {.call = {.collective = kind, .count = bytes, .detail = mix(0, split_label)},
          .timeout = parent.timeout(),
          .label = split_label};
}

// The entries of the ranks that are left, in the order of the parts.
std::vector<SplitEntry> gather_entries(Communicator& parent, SplitEntry mine) {
  std::vector<SplitEntry> entries(parent.size());
  Operation allgather = collective(parent, Collective::allgather, sizeof mine);
  allgather.in = reinterpret_cast<std::byte*>(&mine);
  allgather.out = reinterpret_cast<std::byte*>(entries.data());
  parent.run(allgather);
  for (int rank = 0; rank < parent.size(); ++rank) entries[rank].rank = rank;
  std::erase_if(entries, [&](const SplitEntry& entry) { return entry.nonce == 0; });
  std::ranges::stable_sort(entries, {}, &SplitEntry::key);
  return entries;
}

// A part that survives knows a death only by a lifeline, and a rank may die before it has any.
// A rank that misses the first of these barriers cannot pass the second, so it never gets the part,
// and counts as dead there. Any other rank has its lifelines. `part` is null if this rank's does
// not survive.
void connect_lifelines(Communicator& parent, Membership* part,
                       std::span<const SplitEntry> entries) {
  const auto count_lost_as_dead = [&] {
    const Mask active = parent.active_on_host();
    for (int rank = 0; part != nullptr && active && rank < std::ssize(entries); ++rank) {
      if ((*active)[entries[rank].rank] == 0) part->presume_dead(rank);
    }
  };
  count_lost_as_dead();
  if (part != nullptr) part->connect();
  parent.run(collective(parent, Collective::barrier));
  count_lost_as_dead();
  parent.run(collective(parent, Collective::barrier));
}

}  // namespace

Settings settings_of_part(const Settings& parent, const Config* config) {
  Settings settings = parent.overridden_by(config);
  const auto keep = [&](const char* key, auto Settings::*field) {
    if (settings.*field == parent.*field) return;
    refuse(
        "{} differs from the parent's, but a part uses its parent's connections and listeners; "
        "for another value, make the communicator with tutti_comm_init",
        key);
  };
  keep("transports", &Settings::transports);
  keep("interface", &Settings::interfaces);
  keep("connections", &Settings::connections);
  keep("ports", &Settings::ports);
  keep("secret", &Settings::secret);
  keep("encryption", &Settings::encryption);
  return settings;
}

void check_members(const Communicator& parent, std::span<const int> ranks) {
  std::vector<bool> is_member(parent.size());
  for (const int rank : ranks) {
    if (rank < 0 || rank >= parent.size())
      refuse("ranks has {}, but the ranks are 0 to {}", rank, parent.size() - 1);
    if (is_member[rank]) refuse("ranks has {} twice", rank);
    is_member[rank] = true;
  }
  if (!is_member[parent.rank()]) refuse("ranks lacks the calling rank, {}", parent.rank());
}

std::shared_ptr<ControlPlane> open_part(Communicator& parent, std::span<const int> ranks,
                                        uint64_t id, double shortest_silence, Settings settings) {
  const Roster& whole = parent.control().roster();
  Roster part = whole.only(ranks);
  part.id = id;
  part.name = settings.name;
  part.shortest_silence = shortest_silence;
  part.key = derive_key({whole.key, "part", std::to_string(id)});
  return ControlPlane::open(*parent.service(), std::move(part), std::move(settings));
}

Communicator* split(Communicator& parent, int color, int key, const Config* config) {
  Settings settings = settings_of_part(parent.control().settings, config);
  const uint32_t number = ++parent.control().splits;
  if (config == nullptr || !config->values.contains("name")) {
    settings.name = fmt::format("{}/part {}.{}", settings.name, number, color);
  }
  return split(parent, color, key, std::move(settings));
}

Communicator* split(Communicator& parent, int color, int key, Settings settings) {
  SplitEntry mine{.nonce = random_number() | 1,
                  .silence_in_shrink = settings.silence_in_shrink(),
                  .color = color,
                  .key = key,
                  .survives = settings.survive};
  const auto written = fmt::format_to_n(mine.settings.data(), mine.settings.size(), "{}",
                                        fmt::join(settings.shared(), ", "));
  invariant(written.size <= mine.settings.size(), "a part's settings fit in its entry");
  std::vector<SplitEntry> entries = gather_entries(parent, mine);
  const bool any_survives = std::ranges::any_of(entries, &SplitEntry::survives);
  std::erase_if(entries, [&](const SplitEntry& entry) { return entry.color != color; });
  const SplitEntry& first = entries.front();
  const auto odd = std::ranges::find_if(
      entries, [&](const SplitEntry& entry) { return entry.settings != first.settings; });

  std::shared_ptr<ControlPlane> part;

  try {
    if (color >= 0 && odd == entries.end()) {
      std::vector<int> ranks(entries.size());
      std::ranges::transform(entries, ranks.begin(), &SplitEntry::rank);
      const SplitEntry strictest = std::ranges::min(entries, {}, &SplitEntry::silence_in_shrink);
      part =
          open_part(parent, ranks, first.nonce, strictest.silence_in_shrink, std::move(settings));
    }
    // After this, every member of a part answers for it.
    parent.run(collective(parent, Collective::barrier));
    if (any_survives) connect_lifelines(parent, part ? part->membership.get() : nullptr, entries);
  } catch (const std::exception&) {
    parent.control().failure.set_local(current_failure());

    parent.check();
  }
  if (part) return Communicator::create(parent.service(), part);
  if (color < 0) return nullptr;
  throw Failure(
      TUTTI_MISMATCH,
      fmt::format("the settings of a part differ: rank {} has {}, rank {} has {}", first.rank,
                  printable(first.settings_text()), odd->rank, printable(odd->settings_text())));
}

}  // namespace tutti
