// Where the executor finds its links: in a lane, or in a simulation.
#pragma once

#include <tutti/transport.hpp>

namespace tutti {

class PeerLinks {
 public:
  PeerLinks() = default;
  PeerLinks(const PeerLinks&) = delete;
  PeerLinks& operator=(const PeerLinks&) = delete;
  virtual ~PeerLinks() = default;

  // Null until the link has been requested by either end, made, and collected.
  virtual Link* operator[](int peer) const = 0;
  [[nodiscard]] virtual int peer_of(const Link& link) const = 0;
  virtual void request(int peer) = 0;
  // Returns whether any link has arrived.
  virtual bool collect() = 0;
};

}  // namespace tutti
