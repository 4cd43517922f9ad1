// The one rule for whether a collective lends a message, so that the peer reads it where it lies,
// or copies it. docs/internals/allreduce.md has it in words. A link that cannot reach the memory
// copies it anyway.
#pragma once

#include "lib/host/prepared_call.hpp"

namespace tutti {

inline Lending lending_of(const Operation& operation, const PreparedCall& prepared,
                          const Tiling& tiling, Place from, size_t bytes, const Link& link,
                          bool single_copy) {
  // A call that lends must wait at its end for the readers, which below this costs more than a
  // copy.
  constexpr size_t min_block_bytes = 32 << 10;
  if (bytes < min_lent_bytes || tiling.block_elements * prepared.element_size < min_block_bytes) {
    return Lending::copy;
  }
  // An output never changes once it is written, and scratch soon does.
  const bool input_stays = !operation.in_place || prepared.bound_plan->plan.lends_input_in_place;
  if (from != Place::output && (from != Place::input || !input_stays)) return Lending::copy;

  if (single_copy) return Lending::single_copy;

  // The owner of a cached line that a peer has read must take it back to write it again, which
  // between distant cores costs more than the call. Shuttles avoid that
  // (transports/shm/shuttles.hpp). The root of a broadcast has nothing else to do, and by copying
  // takes half of the reader's work.
  const bool prefers_copy = prepared.bytes_of(operation) < prepared.min_streaming_bytes ||
                            operation.call.collective == Collective::broadcast;
  const bool has_shuttles = link.window() != nullptr && link.window()->links == 1;
  return prefers_copy && has_shuttles ? Lending::copy : Lending::lend;
}

}  // namespace tutti
