// What the parts of the stand-in share: contexts, their streams, and blocks of memory.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "tests/cuda/stand_in/stand_in.hpp"

// The handles of <cuda.h> point to these.

struct CUctx_st {
  int device = 0;
  std::atomic<CUresult> ruin = CUDA_SUCCESS;
  std::array<std::atomic<bool>, tutti::stand_in::devices> reaches{};
  std::atomic<bool> shares_device = false;  // With another process, as far as it knows.
  CUstream legacy = nullptr;
};

struct CUstream_st {
  CUcontext context = nullptr;
  unsigned long long id = 0;
  bool blocking = false;  // It and the legacy stream wait for each other.
  std::atomic<bool> capturing = false;
  std::atomic<bool> destroyed = false;

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  uint64_t enqueued = 0;
  uint64_t done = 0;
  bool has_thread = false;
};

namespace tutti::stand_in {

// Lies before a device block's bytes, in the file that all who have it open share.
struct Header {
  std::array<std::atomic<pid_t>, 64> importers;
  std::atomic<size_t> bytes_read_by_peers;
};

struct Block {
  enum class Kind : uint8_t { allocated, opened, pinned, registered };

  Block() = default;
  Block(const Block&) = delete;
  ~Block();
  [[nodiscard]] bool is_host() const { return kind >= Kind::pinned; }

  Kind kind = Kind::allocated;
  CUdeviceptr start = 0;
  size_t size = 0;
  std::byte* bytes = nullptr;
  Header* header = nullptr;
  int file = -1;
  uint64_t inode = 0;
  CUcontext context = nullptr;
  int device = 0;  // The one on which it lies.
  int opens = 1;
  std::atomic<bool> freed = false;
};

struct World {
  std::atomic<pid_t> initialized_in = 0;
  std::array<CUctx_st, devices> contexts;
  std::mutex mutex;
  std::vector<CUstream> streams;
  std::map<CUdeviceptr, std::shared_ptr<Block>> blocks;
};
World& world();

// Ends a call with this result. In work on a stream, it ruins the context.
struct Refusal {
  CUresult result;
};
inline void require(bool condition, CUresult otherwise) {
  if (!condition) throw Refusal{otherwise};
}
[[noreturn]] void undefined_behaviour(std::string_view what);

// Every function of the driver goes through this.
CUresult call(std::string_view function, const std::function<void()>& body);
// The thread's context. Throws if it has none, or if that is ruined.
CUctx_st& current();
CUcontext current_or_null();
// The stream whose work this thread is doing.
CUstream_st& running_stream();

CUstream_st& stream_for(CUstream handle);
CUstream make_stream(CUcontext context, bool blocking);
void put(CUstream handle, std::function<void()> work);
void synchronize(CUctx_st& context);
// Gives the processor away, for longer as `pauses` grows. Throws if the context is ruined.
void pause_work(uint64_t pauses);

std::shared_ptr<Block> block_at(CUdeviceptr address);
// As `reach`, but gives the block.
std::shared_ptr<Block> reachable_block(CUdeviceptr address, size_t bytes);

}  // namespace tutti::stand_in
