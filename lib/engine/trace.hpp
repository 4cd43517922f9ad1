// One lane's timeline, in the JSON trace format that Perfetto opens. All the ranks and parts of a
// job append to one file, which is readable at any moment since its closing bracket is optional.
#pragma once

#include "lib/control/context.hpp"

namespace tutti {

class Trace {
 public:
  // Throws if the file cannot be made.
  Trace(const Context& context, Traffic traffic);

  // Collectives follow each other, and their waits lie within them.
  void begin_call(const Call& call, std::string_view label);
  void end_call();
  // Call this after each advance of an unfinished call. Advances in which nothing moves form a
  // wait.
  void note_progress(bool moved, int awaited);

  // Transfers overlap, so each is known by an address.
  void begin_transfer(const void* id, const std::string& name);
  void end_transfer(const void* id, const std::string& name);

  // A failure here ends the trace with a warning, and leaves the job alone.
  void flush();

 private:
  void end_wait(double moment);
  void add(char phase, double moment, const std::string& fields = "");

  Descriptor file_;
  int verbosity_;
  std::string track_;   // The fields that place an event.
  double wall_offset_;  // The wall clock less `now()`, so that hosts line up.
  std::string pending_;
  bool lock_is_stuck_ = false;

  uint64_t calls_ = 0;
  bool in_call_ = false;
  int awaited_ = -1;
  double waiting_since_ = 0;
};

}  // namespace tutti
