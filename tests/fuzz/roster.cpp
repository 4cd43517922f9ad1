// A roster, and all that is worked out from its cards.
#include "lib/control/roster.hpp"

#include "tests/fuzz/fuzz.hpp"

namespace tutti::testing {

void fuzz(Input input) {
  const Roster roster = decode_checked<FlatRoster>(input).unfold();
  const Cluster cluster = roster.cluster();
  assert(std::ssize(cluster.sites) == roster.size() && cluster.oversubscription >= 1);
  for (int peer = 0; peer < roster.size(); ++peer) {
    assert(roster.describe(peer).starts_with("rank "));
    const int connections = roster.connections_to(peer);
    assert(connections >= 1 && connections <= UINT8_MAX);
    for (const Route& route :
         {roster.control_route(peer), roster.link_route(peer, connections - 1)}) {
      for (const Address& address : route.addresses) assert(!address.text().empty());
    }
  }
}

}  // namespace tutti::testing
