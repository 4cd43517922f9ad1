#include "lib/gpu/device.hpp"

#include <bit>

#include "lib/gpu/gpu_lane.hpp"
#include "lib/modules/loader.hpp"

namespace tutti::device {
namespace {

std::optional<int> owner_of(const void* start) {
  const cuda::PointerInfo where = load_cuda().locate(address_of(start));
  if (!where.known) refuse("the buffer at {:#x} is not CUDA memory", address_of(start));
  return where.owner;
}

// The one device that owns buffers of the work, if any does.
std::optional<int> owner_of(const Work& work) {
  std::optional<int> owner;
  const void* last = nullptr;
  const auto visit = [&](const void* start, size_t count) {
    if (start == nullptr || count == 0 || std::exchange(last, start) == start) return;
    const std::optional<int> its = owner_of(start);
    if (its && owner && its != owner) refuse("buffers lie on CUDA devices {} and {}", *owner, *its);
    if (its) owner = its;
  };
  for (const Operation& operation : work.operations()) {
    visit(operation.in, operation.call.count);
    visit(operation.out, operation.call.count);
    visit(operation.mask, 1);
    if (operation.factor && operation.factor->form == Factor::Form::address)
      visit(std::bit_cast<const void*>(operation.factor->bits), 1);
    for (const Block& block : operation.ins) visit(block.data, block.count);
    for (const Block& block : operation.outs) visit(block.data, block.count);
  }
  for (const Transfer& transfer : work.transfers())
    visit(transfer.block.data, transfer.block.count);
  return owner;
}

}  // namespace

void submit(Work& work, void* stream, bool has_handle) {
  Communicator& comm = work.communicator();
  comm.refuse_if_failed();
  cuda::Driver& driver = load_cuda();
  const std::optional<int> owner = owner_of(work);
  auto& lane = static_cast<GpuLane&>(comm.gpu_engine([&] {
    cuda::Gpu& gpu = driver.gpu(owner ? *owner : driver.device_of(stream));
    gpu.inspect(stream);
    try {
      return std::make_unique<GpuLane>(comm, gpu);
    } catch (const std::exception&) {
      // The other ranks may be in the call already, so this cannot be a mere refusal.
      comm.control().failure.set_local(current_failure());
      throw comm.report_failure();
    }
  }));
  if (const int used = lane.gpu().identity().ordinal; owner && *owner != used) {
    refuse("buffers lie on CUDA device {}, but this communicator has used device {} before", *owner,
           used);
  }
  lane.submit(work, stream, has_handle);
}

void check_buffer(const void* start) { owner_of(start); }

}  // namespace tutti::device
