// Somebody else's key-value store, through which rank 0 passes a ticket to the other ranks.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "lib/rendezvous/patience.hpp"

namespace tutti {

class Noticeboard {
 public:
  virtual ~Noticeboard() = default;
  // Rank 0 calls the first, once for each key, and every other rank the second.
  virtual void post(const std::string& key, const std::string& ticket, Patience& patience) = 0;
  virtual std::string await(const std::string& key, Patience& patience) = 0;
};

std::unique_ptr<Noticeboard> open_callers_store(const tutti_store& store);

}  // namespace tutti
