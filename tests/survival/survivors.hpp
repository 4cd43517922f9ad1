// Helpers for the tests of communicators with survive=1.
#pragma once

#include <fmt/format.h>

#include "tests/failures/faults.hpp"

namespace tutti::testing {

using Mask = std::vector<int32_t>;

inline const Settings surviving{{"survive", "1"}};

inline Mask all_but(int size, const std::vector<int>& lost) {
  Mask mask(size, 1);
  for (const int rank : lost) mask[rank] = 0;
  return mask;
}

inline Mask active_in(tutti_comm* comm) {
  Mask mask(tutti_comm_size(comm), -1);
  RANK_OK(tutti_comm_active(comm, mask.data()));
  return mask;
}

// Makes a blocking call, checks its result against the active mask, and returns the mask.
inline Mask take_part(const Rank& me, const Call& call = {.count = 1000},
                      const Placement& placement = {}) {
  me.note(describe(call, placement));
  const Trial trial(me.comm, call, placement);
  RANK_OK(trial.post());
  const Mask mask = active_in(me.comm);
  trial.verify(mask);
  return mask;
}

#define RANK_MASK(got, wanted) \
  [&](const Mask& seen) { RANK_CHECK(seen == (wanted), "not {}", fmt::join(seen, "")); }(got)

// Calls tutti_comm_admit until some rank is admitted.
inline Mask admit_somebody(const Rank& me) {
  for (Mask admitted(me.size);; sleep_for(2ms)) {
    RANK_OK(tutti_comm_admit(me.comm, admitted.data()));
    if (admitted != Mask(me.size)) return admitted;
  }
}

}  // namespace tutti::testing
