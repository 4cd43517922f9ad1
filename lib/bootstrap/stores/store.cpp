#include "lib/bootstrap/stores/store.hpp"

#include "lib/os/descriptor.hpp"

namespace tutti {
namespace {

struct InitCounts {
  std::mutex mutex;
  std::map<std::string, int> of_key;
};

// The store that the user gave to tutti_config_set_store.
class UserStore final : public KeyValueStore {
 public:
  UserStore(const tutti_store& store, InitDeadline& deadline)
      : KeyValueStore(Scope::any_job, deadline), store_(store) {}

 private:
  void set(const std::string& key, const std::string& value) override {
    check(store_.set(store_.context, key.c_str(), value.data(), value.size()), "set", key);
  }

  std::optional<std::string> get(const std::string& key) override {
    std::string value(TUTTI_TICKET_SIZE, '\0');
    size_t size = 0;
    const tutti_status status =
        store_.get(store_.context, key.c_str(), value.data(), value.size(), &size);
    if (status == TUTTI_TIMEOUT) return std::nullopt;
    check(status, "get", key);
    return value.substr(0, size);
  }

  static void check(tutti_status status, std::string_view action, const std::string& key) {
    if (status == TUTTI_OK) return;
    throw Failure(status, fmt::format("the store failed to {} the key \"{}\"", action, key));
  }

  tutti_store store_;
};

}  // namespace

// An init that fails uses up its generation too, or the ranks' counts would drift apart.
int& KeyValueStore::generation(const std::string& key) {
  const auto [entry, is_new] = generations_.try_emplace(key, 0);
  if (is_new && scope_ == Scope::this_job) {
    auto& inits = per_process<InitCounts>();
    const std::lock_guard lock(inits.mutex);
    entry->second = inits.of_key[key]++;
  }
  return entry->second;
}

// Launchers take only short, plain keys, so theirs are hashed.
std::string KeyValueStore::generation_key(const std::string& key) {
  return scope_ == Scope::this_job ? fmt::format("tutti-{:x}-{}", mix(0, key), generation(key))
                                   : fmt::format("{}/{}", key, generation(key));
}

void KeyValueStore::publish(const std::string& key, const std::string& value) {
  if (may_hold_stale_values()) latest(key);
  set(generation_key(key), value);
  ++generation(key);
}

std::optional<std::string> KeyValueStore::next(const std::string& key) {
  std::optional<std::string> value = get(generation_key(key));
  if (value) ++generation(key);
  return value;
}

std::optional<std::string> KeyValueStore::latest(const std::string& key) {
  for (std::optional<std::string> last;; deadline_.wait({}, 0)) {
    std::optional<std::string> value = next(key);
    if (!value) return last;
    if (deadline_.expired()) throw deadline_.timeout("the store to show the last value of " + key);
    last = std::move(value);
  }
}

std::unique_ptr<KeyValueStore> open_user_store(const tutti_store& store, InitDeadline& deadline) {
  return std::make_unique<UserStore>(store, deadline);
}

}  // namespace tutti
