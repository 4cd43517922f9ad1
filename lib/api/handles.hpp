// What lies behind the opaque handles of the C ABI.
#pragma once

#include "lib/api/boundary.hpp"
#include "lib/engine/communicator.hpp"

struct tutti_config : tutti::Config {};

struct tutti_batch {
  tutti::WorkHandle draft;
};

namespace tutti {

inline tutti_comm* handle_of(Communicator* comm) { return reinterpret_cast<tutti_comm*>(comm); }

inline Communicator& communicator_of(tutti_comm* comm) {
  return required(reinterpret_cast<Communicator*>(comm), "comm");
}

inline Work& work_of(tutti_work* work) { return required(reinterpret_cast<Work*>(work), "work"); }

// Blocks if `handle` is null.
inline void launch(WorkHandle work, tutti_work** handle) {
  Communicator& comm = work->communicator();
  if (handle == nullptr) return comm.run(std::move(work));
  *handle = nullptr;
  comm.post(*work);
  *handle = reinterpret_cast<tutti_work*>(work.release());
}

}  // namespace tutti
