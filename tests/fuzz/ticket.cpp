// A ticket, as a user or a store hands it over.
#include "lib/bootstrap/ticket.hpp"

#include "tests/fuzz/fuzz.hpp"

namespace tutti::testing {

void fuzz(Input input) {
  const std::string head = take_byte(input) % 2 == 0 ? "" : "tutti1,secret,0000000000000001,";
  const std::string text =
      head + std::string(reinterpret_cast<const char*>(input.data()), input.size());
  const RootAddress root = root_address_of(text, 1, Host{.key = 1});
  assert(text.size() < TUTTI_TICKET_SIZE && !root.route.addresses.empty());
  for (const Address& address : root.route.addresses) {
    assert(address.host.size() == (address.family == Address::Family::ipv4 ? 4 : 16));
  }
}

}  // namespace tutti::testing
