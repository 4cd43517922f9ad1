// One process's GPU in a run on CUDA memory. It holds copies of buffers that the host fills and
// checks. Only a build with the stand-in for CUDA has one.
#pragma once

#include <functional>

#include "tests/support/buffer.hpp"

namespace tutti::testing::chaos {

class Gpu {
 public:
  static bool is_built();
  static std::unique_ptr<Gpu> open(int device);
  virtual ~Gpu() = default;

  // The stream of the collectives.
  [[nodiscard]] virtual void* stream() const = 0;
  [[nodiscard]] virtual void* new_stream() const = 0;
  virtual void synchronize() const = 0;
  // Captures what `post` puts on the stream, and launches that as a graph if it succeeds.
  virtual tutti_status replay(const std::function<tutti_status()>& post) const = 0;

  // Both wait for their copy, and for nothing else. Memory is never used twice, so a late write
  // cannot be hidden.
  virtual std::byte* upload(std::span<const std::byte> bytes) = 0;
  virtual void download(std::span<std::byte> bytes, const std::byte* from) const = 0;
};

// Buffers, with their guards, that have been copied to a GPU. Without one they stay where they are.
class Mirror {
 public:
  Mirror() = default;
  Mirror(Gpu* gpu, std::vector<Buffer> buffers);

  // The address that tutti gets for one in the buffers.
  void* relocate(void* address) const;
  // Copies the buffers back.
  void fetch() const;

 private:
  Gpu* gpu_ = nullptr;
  std::vector<Buffer> buffers_;
  std::vector<std::byte*> copies_;
};

}  // namespace tutti::testing::chaos
