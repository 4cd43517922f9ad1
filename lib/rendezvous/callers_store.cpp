// The store that the caller gave to tutti_config_set_store, as a noticeboard.
#include "lib/rendezvous/noticeboard.hpp"

namespace tutti {
namespace {

class CallersStore final : public Noticeboard {
 public:
  explicit CallersStore(const tutti_store& store) : store_(store) {}

  void post(const std::string& key, const std::string& ticket, Patience& /*patience*/) override {
    check(store_.set(store_.context, key.c_str(), ticket.data(), ticket.size()), "set", key);
  }

  std::string await(const std::string& key, Patience& patience) override {
    std::string ticket(TUTTI_TICKET_SIZE, '\0');
    for (; !patience.exhausted(); patience.pause()) {
      size_t size = 0;
      const tutti_status status =
          store_.get(store_.context, key.c_str(), ticket.data(), ticket.size(), &size);
      if (status == TUTTI_TIMEOUT) continue;
      check(status, "get", key);
      return ticket.substr(0, size);
    }
    throw patience.timeout(fmt::format("rank 0 to set the key \"{}\" in the store", key));
  }

 private:
  static void check(tutti_status status, std::string_view action, const std::string& key) {
    if (status == TUTTI_OK) return;
    throw Failure(status, fmt::format("the store failed to {} the key \"{}\"", action, key));
  }

  tutti_store store_;
};

}  // namespace

std::unique_ptr<Noticeboard> open_callers_store(const tutti_store& store) {
  return std::make_unique<CallersStore>(store);
}

}  // namespace tutti
