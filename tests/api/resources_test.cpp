// What calls cost in allocations and memory, and the largest calls. This program replaces malloc,
// so it is not built with the sanitizers, which do the same.
#include <sys/resource.h>
#include <sys/socket.h>

#include <array>
#include <catch2/catch.hpp>
#include <fstream>
#include <thread>

#include "tests/support/handshake.hpp"
#include "tests/support/messages.hpp"
#include "transports/shm/shm.hpp"
#include "transports/tcp/tcp.hpp"

namespace {
thread_local size_t allocations = 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_memalign(size_t alignment, size_t size);

// The two functions under operator new.
void* malloc(size_t size) noexcept {
  ++allocations;
  return __libc_malloc(size);
}

void* aligned_alloc(size_t alignment, size_t size) noexcept {
  ++allocations;
  return __libc_memalign(alignment, size);
}
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)

namespace tutti::testing {
namespace {

constexpr size_t mebi = 1 << 20;

size_t allocations_in(const std::function<void()>& action) {
  const size_t before = allocations;
  action();
  return allocations - before;
}

TEST_CASE("a repeated call allocates nothing, blocking or with a handle") {
  for (const JobOptions& job : on_each_transport(2)) {
    run(job, [](Rank& me) {
      RANK_CHECK(allocations_in([] { make_config({}); }) > 0,
                 "the library's malloc is not counted");
      for (size_t count : {2, 3000, 300'000}) {
        const Buffer input(2 * count * sizeof(float));
        const Buffer output(2 * count * sizeof(float), Memory::mapped);
        const void* in = input.data();
        void* out = output.data();

        const auto repeat = [&](auto function, auto... arguments) {
          for (int round = 0; round < 8; ++round) {
            RANK_OK(function(me.comm, arguments..., nullptr, nullptr));
            tutti_work* work = nullptr;
            RANK_OK(function(me.comm, arguments..., nullptr, &work));
            RANK_OK(finish(work));
          }
        };
        const std::function calls = [&] {
          repeat(tutti_barrier);
          repeat(tutti_allreduce, in, out, count, TUTTI_FLOAT32, TUTTI_SUM);
          repeat(tutti_allreduce, out, out, count, TUTTI_BFLOAT16, TUTTI_AVG);
          repeat(tutti_reduce_scatter, in, out, count, TUTTI_FLOAT32, TUTTI_SUM);
          repeat(tutti_allgather, in, out, count, TUTTI_FLOAT32);
          repeat(tutti_alltoall, in, out, count, TUTTI_FLOAT32);
          repeat(tutti_broadcast, in, out, count, TUTTI_FLOAT32, 0);
        };
        calls();
        // A wait of 100 ms asks the peer what it is doing, and the first trial of another algorithm
        // builds its plan. Both allocate, and both are rare.
        uint64_t made = 1;
        for (int pass = 0; pass < 50 && made > 0; ++pass) {
          made = allocations_in(calls);
          RANK_OK(tutti_allreduce(me.comm, &made, &made, 1, TUTTI_UINT64, TUTTI_MAX, {}, {}));
        }
        RANK_CHECK(made == 0, "{} allocations at {} elements", made, count);
      }
    });
  }
}

// Timing decides when a link first has to queue or stage a message, or gets one in pieces.
TEST_CASE("a link allocates nothing once it is made, however far its reader lags") {
  const bool shm = GENERATE(false, true);
  run({.size = 1, .init = false}, [=](Rank&) {
    std::array sockets{-1, -1};
    RANK_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()) == 0);
    const auto connect = [&](size_t end) {
      const auto own = std::span(sockets).subspan(end, 1);
      return shm ? make_shm_transport({.single_copy = SingleCopy::always})->connect({own})
                 : make_tcp_transport()->connect({own});
    };
    const std::array links{connect(0), connect(1)};
    TransportLink& sender = *links[0];
    TransportLink& reader = *links[1];
    RANK_CHECK(!join_with_retries(sender) || !shm);
    RANK_CHECK(join_with_retries(reader) && join_with_retries(sender));
    const std::vector bytes(max_message_bytes, std::byte{7});
    const std::function traffic = [&] {
      int unread = 0;
      for (; sender.has_room(bytes.size()); ++unread) {
        sender.send(0, bytes, unread == 0 ? Lending::lend : Lending::copy);
      }
      RANK_CHECK(unread >= link_depth);
      for (; unread > 0; sender.flush()) {
        const auto* message = reader.peek();
        if (message == nullptr) continue;
        const std::byte* data = message->data != nullptr ? message->data : reader.fetch(nullptr);
        if (data == nullptr) continue;
        RANK_CHECK(std::ranges::equal(bytes, std::span(data, message->size)) && reader.release());
        --unread;
      }
    };
    const size_t made = allocations_in(traffic);
    RANK_CHECK(made == 0, "{} allocations", made);
  });
}

size_t status_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) continue;
  size_t kibibytes = 0;
  RANK_CHECK(status >> kibibytes, "no {} in /proc/self/status", field);
  return kibibytes << 10;
}

// The most that the process has held, shared memory included, since this was made.
class PeakGrowth {
 public:
  PeakGrowth() {
    RANK_CHECK(std::ofstream("/proc/self/clear_refs") << "5" << std::flush);  // resets the peak
    start_ = status_bytes("VmRSS:");
  }
  size_t bytes() const { return std::max(status_bytes("VmHWM:"), start_) - start_; }

 private:
  size_t start_;
};

TEST_CASE("64 MiB calls need under 16 MiB beyond the caller's buffers") {
  for (JobOptions job : with_each_algorithm(4)) {
    const bool automatic = job.settings["algorithm"] == "auto";
    if (job.threads || (job.before_init == nullptr && !automatic)) continue;
    job.init = false;
    run(job, [&](Rank& me) {
      constexpr size_t count = 64 * mebi / 2;
      constexpr tutti_dtype dtype = TUTTI_BFLOAT16;  // whose partial sums are twice as wide
      const Buffer buffer(64 * mebi);
      std::byte* all = buffer.data();
      std::byte* mine = all + me.rank * 16 * mebi;
      const PeakGrowth growth;
      RANK_OK(me.init());
      RANK_OK(tutti_allreduce(me.comm, all, all, count, dtype, TUTTI_SUM, nullptr, nullptr));
      if (automatic) {
        RANK_OK(tutti_reduce(me.comm, all, all, count, dtype, TUTTI_SUM, 0, nullptr, nullptr));
        RANK_OK(tutti_reduce_scatter(me.comm, all, mine, count / 4, dtype, TUTTI_SUM, nullptr,
                                     nullptr));
        RANK_OK(tutti_allgather(me.comm, mine, all, count / 4, dtype, nullptr, nullptr));
        RANK_OK(tutti_alltoall(me.comm, all, all, count / 4, dtype, nullptr, nullptr));
        RANK_OK(tutti_broadcast(me.comm, all, all, count, dtype, 0, nullptr, nullptr));
      }
      RANK_CHECK(growth.bytes() < 16 * mebi, "{} bytes", growth.bytes());
    });
  }
}

TEST_CASE("a flood of messages that nobody has asked for takes bounded memory") {
  for (const char* transport : {"shm", "tcp"}) {
    run({.settings = {{"transports", transport}}}, [](Rank& me) {
      constexpr int messages = 20'000;
      const auto size_of = [](int index) { return index % 100 == 0 ? mebi : 4000; };
      const Buffer buffer(mebi);
      const Bytes pattern = random_bytes(1);
      if (me.rank == 0) {
        fill(buffer.bytes(), pattern);
        me.await("measuring");
        std::vector<tutti_work*> works(messages);
        for (int index = 0; index < messages; ++index) {
          RANK_OK(tutti_send(me.comm, buffer.data(), size_of(index), TUTTI_UINT8, 1, 0, nullptr,
                             &works[index]));
        }
        send(me, {1, 1, 8});
        for (tutti_work* work : works) RANK_OK(finish(work));
        return;
      }
      const PeakGrowth growth;
      me.signal("measuring");
      receive(me, {0, 1, 8});  // sent after the whole flood
      RANK_CHECK(growth.bytes() < 16 * mebi, "{} bytes", growth.bytes());
      for (int index = 0; index < messages; ++index) {
        const auto message = buffer.bytes().first(size_of(index));
        std::ranges::fill(message, std::byte{});
        RANK_OK(tutti_recv(me.comm, message.data(), message.size(), TUTTI_UINT8, 0, 0, nullptr,
                           nullptr));
        RANK_CHECK(holds(message, pattern));
      }
    });
  }
}

TEST_CASE("an allocation beyond the limit on a file's size fails, and raises no signal") {
  run({.size = 1, .init = false}, [](Rank&) {
    const rlimit limit{16 * mebi, 16 * mebi};
    RANK_CHECK(setrlimit(RLIMIT_FSIZE, &limit) == 0);
    void* memory = nullptr;
    RANK_FAILS(tutti_mem_alloc(32 * mebi, &memory), TUTTI_SYSTEM_ERROR, "ulimit -f");
    RANK_OK(tutti_mem_alloc(mebi, &memory));
    RANK_OK(tutti_mem_free(memory));
  });
}

TEST_CASE("one call carries more than 2 GiB") {
  const char* transport = GENERATE("shm", "tcp");
  run({.settings = {{"transports", transport}}}, [](Rank& me) {
    check(me, {.count = (size_t{1} << 31) + 5, .dtype = TUTTI_UINT8}, {.in_place = true});
  });
}

}  // namespace
}  // namespace tutti::testing
