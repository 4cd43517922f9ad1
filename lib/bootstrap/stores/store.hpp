// Somebody else's key-value store, through which rank 0 passes a ticket to the other ranks.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "lib/bootstrap/init_deadline.hpp"
#include "lib/os/hash.hpp"

namespace tutti {

class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  // Rank 0 calls the first, and every other rank the second.
  virtual void post(const std::string& key, const std::string& ticket, InitDeadline& deadline) = 0;
  virtual std::string await(const std::string& key, InitDeadline& deadline) = 0;
  // Whether a key may hold the ticket of an earlier init, until rank 0 posts over it.
  [[nodiscard]] virtual bool keeps_old_tickets() const { return false; }
};

// None of these does anything before it is used.
std::unique_ptr<KeyValueStore> open_callers_store(const tutti_store& store);
std::unique_ptr<KeyValueStore> open_torch_store(const HostAndPort& address, const std::string& run);
std::unique_ptr<KeyValueStore> open_pmi(int socket);
std::unique_ptr<KeyValueStore> open_pmix();

// Each blocks only for as long as the caller's function does.
void put(const tutti_store& store, const std::string& key, const std::string& ticket);
std::optional<std::string> look_up(const tutti_store& store, const std::string& key);

bool pmix_is_installed();
int ask_pmix_for_size(InitDeadline& deadline);

// An MPI launcher takes short, plain keys, and each only once. So every process counts the tickets
// that have passed under a key.
class Editions {
 public:
  std::string current(const std::string& key) {
    return fmt::format("tutti-{:x}-{}", mix(0, key), passed_[key]);
  }
  void advance(const std::string& key) { ++passed_[key]; }

 private:
  std::map<std::string, int> passed_;
};

}  // namespace tutti
