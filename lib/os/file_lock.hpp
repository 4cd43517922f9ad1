// Advisory locks on files that several ranks write.
#pragma once

#include <sys/file.h>

#include "lib/os/deadline.hpp"
#include "lib/os/descriptor.hpp"

namespace tutti {

// A rank that runs holds such a lock for a few writes, and one that is stopped holds it for ever.
inline constexpr double file_lock_seconds = 1;

// Returns false if another process holds the lock for `seconds`, or the file system has no locks.
inline bool lock_file(const Descriptor& file, double seconds = file_lock_seconds) {
  for (Deadline deadline(seconds); flock(file.get(), LOCK_EX | LOCK_NB) != 0;) {
    if (errno != EWOULDBLOCK || deadline.expired()) return false;
    poll_for({}, deadline.pause_seconds());
  }
  return true;
}

}  // namespace tutti
