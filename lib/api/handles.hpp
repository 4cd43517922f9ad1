// What lies behind the opaque handles of the C ABI.
#pragma once

#include "lib/api/boundary.hpp"
#include "lib/communicator/communicator.hpp"
#include "lib/gpu/device.hpp"

struct tutti_config : tutti::Config {};

struct tutti_batch {
  tutti::WorkHandle draft;
  void* stream = nullptr;  // If the draft is on a device.
};

namespace tutti {

inline tutti_comm* handle_of(Communicator* comm) { return reinterpret_cast<tutti_comm*>(comm); }

inline Communicator& communicator_of(tutti_comm* comm) {
  return required(reinterpret_cast<Communicator*>(comm), "comm");
}

inline Work& work_of(tutti_work* work) { return required(reinterpret_cast<Work*>(work), "work"); }

// If `handle` is null, blocks until the work is done, or on a device until it is on the stream.
inline void launch(WorkHandle work, void* stream, tutti_work** handle) {
  Communicator& comm = work->communicator();
  if (handle != nullptr) *handle = nullptr;
  if (work->is_on_device()) {
    device::submit(*work, stream, handle != nullptr);
  } else {
    comm.await_gpu_sends_before(*work);
    handle != nullptr ? comm.post(*work) : comm.run(std::move(work));
  }
  if (handle != nullptr) *handle = reinterpret_cast<tutti_work*>(work.release());
}

}  // namespace tutti
