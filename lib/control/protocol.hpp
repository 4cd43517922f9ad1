// What the service threads of a job say to each other: one request and one reply on a connection,
// which then closes or becomes part of a link.
#pragma once

#include <string>

#include "lib/control/history.hpp"
#include "lib/control/wire.hpp"

namespace tutti {

// Of everything that ranks send each other, on every transport.
inline constexpr uint32_t wire_version = 1;

// Each kind has links of its own, so that neither waits for the other.
enum class Traffic : uint8_t { collective, point_to_point };

enum class Purpose : uint8_t {
  link,      // Make this connection part of a link.
  exchange,  // Take my report, and give me yours.
  rosters,   // From tutti-info: which communicators does this process belong to?
};

// What a rank says of itself.
struct Report {
  Past past;
  int32_t awaited = -1;  // The rank for which its collective call is asleep.
  double waited = 0;     // Seconds since that call first had to sleep.
  bool leaving = false;
  tutti_status status = TUTTI_OK;
  std::string failure;

  auto fields() { return std::tie(past, awaited, waited, leaving, status, failure); }
};

struct Request {
  Purpose purpose = Purpose::exchange;
  uint64_t communicator = 0;
  int32_t to = 0;
  int32_t from = -1;  // Or -1 for tutti-info.
  uint64_t nonce = 0;
  Traffic traffic = Traffic::collective;
  uint8_t rail = 0;
  Report report;

  auto fields() { return std::tie(purpose, communicator, to, from, nonce, traffic, rail, report); }
};

struct Reply {
  bool accepted = false;  // For a link. If both ends dial at once, one of them is declined.
  Report report;

  auto fields() { return std::tie(accepted, report); }
};

}  // namespace tutti
