// RDMA devices: what they report, and the memory that is registered with them.
#pragma once

#include <infiniband/verbs.h>

#include "transports/verbs/ports.hpp"

namespace tutti::verbs {

template <auto destroy>
struct Destroyer {
  void operator()(auto* object) const { destroy(object); }
};
template <class T, auto destroy>
using Owned = std::unique_ptr<T, Destroyer<destroy>>;

// Every port of every device, by name. A port that cannot work has the reason in `unused`.
std::vector<Port> list_ports();

class Device {
 public:
  // All the ranks of a process share a device, and so the registrations of its buffers.
  static std::shared_ptr<Device> open(const std::string& name);
  explicit Device(const std::string& name);

  [[nodiscard]] ibv_context* context() const { return context_.get(); }
  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
  [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }
  // The failure for an errno. `what` completes "cannot ...".
  [[nodiscard]] Failure failure(int error, std::string_view what) const;

 private:
  std::string name_;
  Owned<ibv_context, ibv_close_device> context_;
  Owned<ibv_pd, ibv_dealloc_pd> domain_;
  ibv_device_attr limits_{};
};

// The right to lock memory that only makes a link faster. It lasts as long as a copy is held.
using Allowance = std::shared_ptr<void>;
// Null if the process's allowances would exceed a quarter of its limit on locked memory. The rest
// is left for what links cannot do without.
Allowance try_allow(size_t bytes);

// Memory that is pinned, and known to one device.
class Registration {
 public:
  // On failure the object converts to false.
  Registration(std::shared_ptr<Device> device, std::span<const std::byte> bytes, unsigned access);
  // The same for a GPU's memory, which the device then knows by the GPU's addresses.
  Registration(std::shared_ptr<Device> device, const DeviceMemory& memory, unsigned access);
  // Registers the memory, or throws.
  static std::shared_ptr<Registration> require(const std::shared_ptr<Device>& device,
                                               std::span<const std::byte> bytes, unsigned access);

  explicit operator bool() const { return region_ != nullptr; }
  [[nodiscard]] uint32_t local_key() const { return region_->lkey; }
  [[nodiscard]] uint32_t remote_key() const { return region_->rkey; }

 private:
  std::shared_ptr<Device> device_;
  Owned<ibv_mr, ibv_dereg_mr> region_;
  int error_;
};

}  // namespace tutti::verbs
