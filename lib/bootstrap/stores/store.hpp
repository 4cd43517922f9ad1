// Another program's key-value store, through which rank 0 passes a ticket to the other ranks, and
// ranks leave their contacts for replacements.
//
// A store may take each key only once, and may still hold what earlier inits or dead processes
// wrote. So a value is written under the first free *generation* of its key: KEY/0, KEY/1, ...
#pragma once

#include "lib/bootstrap/init_deadline.hpp"

namespace tutti {

class KeyValueStore {
 public:
  // A PMI or PMIx store holds only what this job's processes have written. Each of their inits uses
  // the next generation, so they need not look for free or newer ones, which PMIx cannot do.
  enum class Scope : uint8_t { this_job, any_job };

  KeyValueStore(Scope scope, InitDeadline& deadline) : deadline_(deadline), scope_(scope) {}
  virtual ~KeyValueStore() = default;

  [[nodiscard]] bool may_hold_stale_values() const { return scope_ == Scope::any_job; }
  void publish(const std::string& key, const std::string& value);
  // The first, or the last, of the generations that have not been read yet. Neither waits for one.
  std::optional<std::string> next(const std::string& key);
  std::optional<std::string> latest(const std::string& key);

 protected:
  InitDeadline& deadline_;

 private:
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
  int& generation(const std::string& key);
  std::string generation_key(const std::string& key);

  const Scope scope_;
  std::map<std::string, int> generations_;  // The next of each key.
};

// None of these does anything before it is used.
std::unique_ptr<KeyValueStore> open_user_store(const tutti_store& store, InitDeadline& deadline);
std::unique_ptr<KeyValueStore> open_torch_store(const HostAndPort& address, const std::string& run,
                                                InitDeadline& deadline);
std::unique_ptr<KeyValueStore> open_pmi_names(int socket, InitDeadline& deadline);
std::unique_ptr<KeyValueStore> open_pmi_values(int socket, InitDeadline& deadline);
std::unique_ptr<KeyValueStore> open_pmix(InitDeadline& deadline);

// A fresh secret from rank 0, which serves all of this process's inits. Empty if the task's one
// connection to Slurm's PMI server is used up, or is left to the program's MPI.
std::string share_secret_through_slurm(int socket, int rank, InitDeadline& deadline);

bool pmix_is_installed();
int ask_pmix_for_size(InitDeadline& deadline);

}  // namespace tutti
