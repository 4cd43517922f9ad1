// The store that the caller gave to tutti_config_set_store, as a noticeboard.
#include "lib/bootstrap/stores/store.hpp"

namespace tutti {
namespace {

void check_store(tutti_status status, std::string_view action, const std::string& key) {
  if (status == TUTTI_OK) return;
  throw Failure(status, fmt::format("the store failed to {} the key \"{}\"", action, key));
}

class CallersStore final : public KeyValueStore {
 public:
  explicit CallersStore(const tutti_store& store) : store_(store) {}

  void post(const std::string& key, const std::string& ticket,
            InitDeadline& /*deadline*/) override {
    put(store_, key, ticket);
  }

  std::string await(const std::string& key, InitDeadline& deadline) override {
    const auto awaited = [&] {
      return fmt::format("rank 0 to set the key \"{}\" in the store", key);
    };
    for (; !deadline.exhausted(awaited); deadline.pause()) {
      if (std::optional<std::string> ticket = tutti::look_up(store_, key))
        return std::move(*ticket);
    }
    throw deadline.timeout(awaited());
  }

 private:
  tutti_store store_;
};

}  // namespace

void put(const tutti_store& store, const std::string& key, const std::string& ticket) {
  check_store(store.set(store.context, key.c_str(), ticket.data(), ticket.size()), "set", key);
}

std::optional<std::string> look_up(const tutti_store& store, const std::string& key) {
  std::string ticket(TUTTI_TICKET_SIZE, '\0');
  size_t size = 0;
  const tutti_status status =
      store.get(store.context, key.c_str(), ticket.data(), ticket.size(), &size);
  if (status == TUTTI_TIMEOUT) return std::nullopt;
  check_store(status, "get", key);
  return ticket.substr(0, size);
}

std::unique_ptr<KeyValueStore> open_callers_store(const tutti_store& store) {
  return std::make_unique<CallersStore>(store);
}

}  // namespace tutti
