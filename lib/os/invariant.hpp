// Assertions that stay on in release builds. A broken invariant is a fault of tutti's or of a
// transport module. It fails the communicator with a text, and never ends the process.
#pragma once

#include <tutti/failure.hpp>

namespace tutti {

[[noreturn, gnu::cold, gnu::noinline]] inline void invariant_is_broken(const char* statement) {
  throw Failure(TUTTI_SYSTEM_ERROR,
                std::string("internal error, please report it; this does not hold: ") + statement);
}

// Not for destructors, since it throws.
inline void invariant(bool holds, const char* statement) {
  if (!holds) [[unlikely]] {
    invariant_is_broken(statement);
  }
}

}  // namespace tutti
