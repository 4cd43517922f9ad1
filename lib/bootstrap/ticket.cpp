#include "lib/bootstrap/ticket.hpp"

#include <fmt/format.h>

#include <map>
#include <mutex>
#include <sstream>

#include "lib/bootstrap/interface_choice.hpp"
#include "lib/bootstrap/launchers/variables.hpp"
#include "lib/control/acceptor.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

constexpr std::string_view format_name = "tutti1";

struct KeptTickets {
  std::mutex mutex;
  std::map<std::string, RootAddress> roots;
};

std::string host_field(uint64_t host) { return fmt::format("{:016x}", host); }

// The text holds a secret, so the error does not quote it.
[[noreturn]] void refuse_ticket() {
  refuse(
      "the ticket is not one that tutti_ticket_create or tutti_unique_id_create of this version "
      "wrote, or it is cut short");
}

size_t bytes_in_ticket(const Address& address) {
  return address.with_port(UINT16_MAX).text().size() + 1;
}

// Guesses only set the order, and as many addresses are kept as fit in `room` bytes.
std::vector<Address> addresses_for_ticket(const Settings& settings, Host host, size_t room) {
  const auto [chosen, shares_load] = choose_interfaces(host, settings.interfaces);
  if (shares_load || chosen.size() == 1) return {chosen.front().addresses.front()};
  if (!chosen.empty()) host.interfaces = chosen;
  std::vector<Address> addresses = host.outside_addresses();
  const std::optional<Address> master = literal_address(variable("MASTER_ADDR"));
  std::ranges::stable_partition(addresses, [&](const Address& one) { return one == master; });
  size_t count = 0;
  for (size_t bytes = bytes_in_ticket(Address::loopback(0)); count < addresses.size(); ++count) {
    bytes += bytes_in_ticket(addresses[count]);
    if (bytes > room) break;
  }
  addresses.resize(count);
  addresses.push_back(Address::loopback(0));
  return addresses;
}

}  // namespace

std::string write_ticket(const std::string& secret, uint64_t host,
                         std::span<const Address> addresses) {
  std::string text = fmt::format("{},{},{}", format_name, secret, host_field(host));
  for (const Address& address : addresses) text += "," + address.text();
  return text;
}

std::string digest_of(std::string_view secret) {
  if (secret.empty()) return "";
  const Key key = derive_key({secret});
  return fmt::format("{:02x}",
                     fmt::join(std::span(reinterpret_cast<const uint8_t*>(key.data()), 16), ""));
}

RootAddress read_ticket(const std::string& ticket, const Host& host) {
  std::vector<std::string> fields;
  std::istringstream text(ticket);
  for (std::string field; std::getline(text, field, ',');) fields.push_back(field);
  if (ticket.size() >= TUTTI_TICKET_SIZE || fields.size() < 4 || fields[0] != format_name) {
    refuse_ticket();
  }
  std::vector<Address> addresses;
  for (const std::string& field : std::span(fields).subspan(3)) {
    const auto parts = parse_host_and_port(field);
    const auto address = parts ? Address::parse_numeric(parts->host, parts->port) : std::nullopt;
    if (!address) refuse_ticket();
    addresses.push_back(*address);
  }
  // On another host, an address that both have, such as a container bridge's, leads back here.
  const bool same_host = fields[2] == host_field(host.key);
  std::ranges::stable_partition(addresses, [&](const Address& address) {
    return same_host ? address.is_loopback() : !host.has(address);
  });
  return {.secret = fields[1], .route = {addresses}, .was_listening = true};
}

Ticket open_ticket(const Settings& settings, const Host& host, bool one_host, size_t capacity) {
  const std::string secret = random_text();
  const size_t room = capacity - 1 - write_ticket(secret, host.key, {}).size();
  std::vector<Address> addresses =
      one_host ? std::vector{Address::loopback(0)} : addresses_for_ticket(settings, host, room);
  Listener listener =
      open_listener(addresses.size() == 1 ? addresses.front() : Address::any(0), settings.ports);
  for (Address& address : addresses) address.port = listener.address.port;
  return {write_ticket(secret, host.key, addresses), {secret, std::move(listener.socket)}};
}

std::string keep_ticket(Ticket ticket) {
  auto& kept = per_process<KeptTickets>();
  const std::lock_guard lock(kept.mutex);
  kept.roots[ticket.text] = std::move(ticket.root);
  return ticket.text;
}

RootAddress root_address_of(const std::string& ticket, int rank, const Host& host) {
  RootAddress root = read_ticket(ticket, host);
  if (rank != 0) return root;
  auto& kept = per_process<KeptTickets>();
  const std::lock_guard lock(kept.mutex);
  auto entry = kept.roots.extract(ticket);
  if (!entry) refuse("a ticket serves one init, and rank 0 must be in the process that created it");
  return std::move(entry.mapped());
}

}  // namespace tutti
