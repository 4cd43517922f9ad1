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

struct Gloo {
  int rank, size;
  std::shared_ptr<gloo::Context> context;
  bool supports(yardstick::Kind kind) { return kind != yardstick::Kind::reduce_scatter; }
  float* allocate(size_t count) { return yardstick::plain_memory(count); }
  void allreduce(float* in, float* out, size_t n) {
    gloo::AllreduceOptions options(context);
    if (in != out) options.setInput(in, n);
    options.setOutput(out, n);
    options.setReduceFunction(
        static_cast<void (*)(void*, const void*, const void*, size_t)>(gloo::sum<float>));
    gloo::allreduce(options);
  }
  void allgather(float* in, float* out, size_t n) {
    gloo::AllgatherOptions options(context);
    options.setInput(in, n);
    options.setOutput(out, n * size);
    gloo::allgather(options);
  }
  void reduce_scatter(float*, float*, size_t) { std::abort(); }
  void broadcast(float* data, size_t n, int root) {
    gloo::BroadcastOptions options(context);
    options.setOutput(data, n);
    options.setRoot(root);
    gloo::broadcast(options);
  }
  void alltoall(float* in, float* out, size_t n) {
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
