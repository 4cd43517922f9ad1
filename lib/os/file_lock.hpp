// Advisory locks on files that several ranks write.
#pragma once

#include <sys/file.h>

#include <cerrno>

#include "lib/os/clock.hpp"
#include "lib/os/thread.hpp"
#include "lib/os/descriptor.hpp"

namespace tutti {

// A rank that runs holds such a lock for a few writes, and one that is stopped holds it for ever.
inline constexpr double file_lock_seconds = 1;

// Returns false if another holds the lock for longer than `seconds`, or the file system has none.
inline bool lock_file(const Descriptor& file, double seconds = file_lock_seconds) {
  for (Stopwatch stopwatch; flock(file.get(), LOCK_EX | LOCK_NB) != 0;) {
    if (errno != EWOULDBLOCK) return false;
    const double waited = stopwatch.read();
    if (waited >= seconds) return false;
    poll_for({}, 100e-6 + waited / 16);
  }
  return true;
}

}  // namespace tutti
