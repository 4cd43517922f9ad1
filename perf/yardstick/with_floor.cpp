// A bare loop for two ranks, with no library: no checks, no failure handling.
// YARDSTICK_FLOOR is one of:
//   mapped  both ranks map both buffers; each rank sums one half, and copies the other half.
//   staged  the buffers are private; data is copied through small shared slots.
//   tcp     the ranks exchange their buffers over one busy-polled loopback connection.
#include <arpa/inet.h>
#include <immintrin.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "harness.hpp"

using yardstick::Element;

constexpr size_t slot_elements = (128 << 10) / sizeof(Element),
                 line_elements = 56 / sizeof(Element);

struct alignas(128) Line {
  std::atomic<uint64_t> sequence;
  Element data[line_elements];
};

struct Shared {
  Line lines[2][2];
  alignas(4096) Element slots[2][2][slot_elements];
};

static void* map_shared(size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE,
              -1, 0);
}

inline void add(float* __restrict to, const float* __restrict from, size_t n) {
  for (size_t i = 0; i < n; ++i) to[i] += from[i];
}

inline void add(yardstick::BFloat16* to, const yardstick::BFloat16* from, size_t n) {
  yardstick::sum_bfloat16(to, to, from, n);
}

struct Floor {
  // Not a power of two: on AMD Zen, addresses that agree in bits 6 to 27 evict each other from L1.
  static constexpr size_t heap_elements = ((size_t{1} << 30) + 37 * size_t{4096}) / sizeof(Element);
  int rank = 0, size = 2, socket = -1;
  std::string mode = std::getenv("YARDSTICK_FLOOR");
  bool mapped = mode == "mapped";
  Shared* shared = static_cast<Shared*>(map_shared(sizeof(Shared)));
  Element* heap = static_cast<Element*>(map_shared(2 * heap_elements * sizeof(Element)));
  size_t heap_used = 0;
  uint64_t sequence = 0;

  bool supports(yardstick::Kind kind) { return kind == yardstick::Kind::allreduce; }

  Element* allocate(size_t count) {
    if (!mapped) return yardstick::plain_memory(count);
    Element* memory = heap + rank * heap_elements + heap_used;
    heap_used += (count / 1024 + 1) * 1024;
    return memory;
  }

  // Publishes n elements with the next sequence number, and returns the peer's elements.
  const Element* synchronize(const Element* data = nullptr, size_t n = 0) {
    ++sequence;
    Line &mine = shared->lines[rank][sequence & 1], &theirs = shared->lines[1 - rank][sequence & 1];
    std::copy_n(data, n, mine.data);
    mine.sequence.store(sequence, std::memory_order_release);
    while (theirs.sequence.load(std::memory_order_acquire) < sequence) _mm_pause();
    return theirs.data;
  }

  void exchange(const Element* out, Element* in, size_t n) {
    const size_t bytes = n * sizeof(Element);
    for (size_t sent = 0, got = 0; sent < bytes || got < bytes;) {
      if (sent < bytes)
        sent +=
            std::max<ssize_t>(0, send(socket, (const char*)out + sent, bytes - sent, MSG_DONTWAIT));
      if (got < bytes)
        got += std::max<ssize_t>(0, recv(socket, (char*)in + got, bytes - got, MSG_DONTWAIT));
    }
  }

  void allreduce(const Element*, Element* data, size_t n) {
    if (socket >= 0) {
      static std::vector<Element> incoming(2 * slot_elements);
      for (size_t at = 0; at < n; at += incoming.size()) {
        const size_t piece = std::min(incoming.size(), n - at);
        exchange(data + at, incoming.data(), piece);
        add(data + at, incoming.data(), piece);
      }
    } else if (n <= line_elements) {
      add(data, synchronize(data, n), n);
    } else if (mapped && n * sizeof(Element) > 8192) {
      const Element* theirs = rank == 0 ? data + heap_elements : data - heap_elements;
      synchronize();
      for (size_t at = 0; at < n; at += 2 * slot_elements) {
        const size_t piece = std::min(2 * slot_elements, n - at), half = piece / 2;
        const size_t starts[] = {at, at + half}, lengths[] = {half, piece - half};
        add(data + starts[rank], theirs + starts[rank], lengths[rank]);
        synchronize();
        std::memcpy(data + starts[1 - rank], theirs + starts[1 - rank],
                    lengths[1 - rank] * sizeof(Element));
      }
      synchronize();
    } else {
      for (size_t at = 0; at < n; at += slot_elements) {
        const size_t piece = std::min(slot_elements, n - at);
        std::memcpy(shared->slots[rank][~sequence & 1], data + at, piece * sizeof(Element));
        synchronize();
        add(data + at, shared->slots[1 - rank][sequence & 1], piece);
      }
    }
  }

  void allgather(const Element* in, Element* out, size_t n) {
    std::copy_n(in, n, out + rank * n);
    std::copy_n(synchronize(in, n), n, out + (1 - rank) * n);
  }
  void barrier() { synchronize(); }
  void reduce_scatter(const Element*, Element*, size_t) { std::abort(); }
  void broadcast(Element*, size_t, int) { std::abort(); }
  void alltoall(const Element*, Element*, size_t) { std::abort(); }
};

static void connect_pair(int ends[2]) {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  ends[0] = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (sockaddr*)&address, length) || listen(listener, 1) ||
      getsockname(listener, (sockaddr*)&address, &length) ||
      connect(ends[0], (sockaddr*)&address, length))
    std::abort();
  ends[1] = accept(listener, nullptr, nullptr);
  for (int i : {0, 1}) setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

static void pin_to_allowed_cpu(int index) {
  cpu_set_t allowed, one;
  sched_getaffinity(0, sizeof allowed, &allowed);
  CPU_ZERO(&one);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
    if (CPU_ISSET(cpu, &allowed) && index-- == 0) CPU_SET(cpu, &one);
  sched_setaffinity(0, sizeof one, &one);
}

int main(int argc, char** argv) {
  Floor floor;
  int ends[2] = {-1, -1};
  if (floor.mode == "tcp") connect_pair(ends);
  floor.rank = fork() == 0;
  floor.socket = ends[floor.rank];
  pin_to_allowed_cpu(floor.rank);
  const int result = yardstick::run(floor, argc, argv);
  if (floor.rank == 0) wait(nullptr);
  return result;
}
