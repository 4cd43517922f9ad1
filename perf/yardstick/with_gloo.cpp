// The harness over Gloo's TCP transport. The rendezvous uses the folder YARDSTICK_STORE.
#include <array>  // Gloo's headers use it without including it.

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include "harness.hpp"

using yardstick::Element;

struct Gloo {
  int rank, size;
  std::shared_ptr<gloo::Context> context;
  bool supports(yardstick::Kind kind) { return kind != yardstick::Kind::reduce_scatter; }
  Element* allocate(size_t count) { return yardstick::plain_memory(count); }
  void allreduce(Element* in, Element* out, size_t n) {
    gloo::AllreduceOptions options(context);
    if (in != out) options.setInput(in, n);
    options.setOutput(out, n);
    using Sum = void (*)(void*, const void*, const void*, size_t);
    options.setReduceFunction(yardstick::is_bfloat16 ? Sum{yardstick::sum_bfloat16}
                                                     : Sum{gloo::sum<float>});
    gloo::allreduce(options);
  }
  void allgather(Element* in, Element* out, size_t n) {
    gloo::AllgatherOptions options(context);
    options.setInput(in, n);
    options.setOutput(out, n * size);
    gloo::allgather(options);
  }
  void reduce_scatter(Element*, Element*, size_t) { std::abort(); }
  void broadcast(Element* data, size_t n, int root) {
    gloo::BroadcastOptions options(context);
    options.setOutput(data, n);
    options.setRoot(root);
    gloo::broadcast(options);
  }
  void alltoall(Element* in, Element* out, size_t n) {
    gloo::AlltoallOptions options(context);
    options.setInput(in, n * size);
    options.setOutput(out, n * size);
    gloo::alltoall(options);
  }
  void barrier() {
    gloo::BarrierOptions options(context);
    gloo::barrier(options);
  }
};

int main(int argc, char** argv) {
  const int rank = std::atoi(std::getenv("RANK")), size = std::atoi(std::getenv("WORLD_SIZE"));
  const char* address = std::getenv("YARDSTICK_ADDRESS");
  auto device = gloo::transport::tcp::CreateDevice(address != nullptr ? address : "127.0.0.1");
  gloo::rendezvous::FileStore store(std::getenv("YARDSTICK_STORE"));
  auto context = std::make_shared<gloo::rendezvous::Context>(rank, size);
  context->connectFullMesh(store, device);
  Gloo library{rank, size, context};
  return yardstick::run(library, argc, argv);
}
