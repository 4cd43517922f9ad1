// Sends and receives of CUDA memory.
#include <catch2/catch.hpp>
#include <numeric>
#include <thread>

#include "tests/cuda/on_gpu.hpp"
#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

std::vector<int32_t> message_of(int sender, size_t count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), sender * 10'000'019);
  return numbers;
}

// All ranks exchange messages in one batch, and check them.
void exchange_all(const Rank& me, OnGpu& gpu, size_t count, size_t skew = 0) {
  gpu.reuse_pool();
  tutti_options options = gpu.options();
  RANK_OK(tutti_batch_create(me.comm, &options.batch));
  const int32_t* in = gpu.upload(message_of(me.rank, count + skew));
  std::vector<int32_t*> outs(me.size);
  for (int peer = 0; peer < me.size; ++peer) {
    if (peer == me.rank) continue;
    outs[peer] = gpu.upload(std::vector<int32_t>(count + 1, 7));
    RANK_OK(tutti_recv(me.comm, outs[peer], count, TUTTI_INT32, peer, 1, &options, nullptr));
    RANK_OK(tutti_send(me.comm, in + skew, count, TUTTI_INT32, peer, 1, &options, nullptr));
  }
  tutti_work* work = nullptr;
  RANK_OK(tutti_batch_post(options.batch, &work));
  RANK_OK(finish(work));
  RANK_OK(tutti_batch_destroy(options.batch));
  for (int peer = 0; peer < me.size; ++peer) {
    if (peer == me.rank) continue;
    std::vector<int32_t> wanted = message_of(peer, count + skew);
    wanted.erase(wanted.begin(), wanted.begin() + ptrdiff_t(skew));
    wanted.push_back(7);
    RANK_CHECK(gpu.download(outs[peer], count + 1) == wanted, "{} from rank {}", count, peer);
  }
}

// A send streams only if both streams come in time, and only once its sender has mapped the pool.
void exchange_until_streamed(const Rank& me, OnGpu& gpu, size_t count) {
  for (uint8_t has_streamed = 0; has_streamed == 0;) {
    const size_t before = STAND_IN(bytes_moved_on_host)();
    RANK_OK(barrier(me));
    exchange_all(me, gpu, count, count % 2);
    has_streamed = STAND_IN(bytes_moved_on_host)() == before;
    RANK_OK(tutti_allreduce(me.comm, &has_streamed, &has_streamed, 1, TUTTI_BOOL, TUTTI_BAND,
                            nullptr, nullptr));
  }
}

TEST_CASE("messages stay on the devices of ranks that can map each other, with no collective") {
  if (!has_stand_in()) return;
  const Arrangement arrangement = GENERATE(from_range(arrangements));
  INFO(arrangement.name);
  run({.size = sanitized || arrangement.one_gpu ? 2 : 3,
       .settings = {{"cuda_buffer", "1024"}},
       .threads = arrangement.threads},
      [&](Rank& me) {
        OnGpu gpu(me, arrangement);
        for (const size_t count : {1'000'001, 2000}) exchange_until_streamed(me, gpu, count);
      });
}

TEST_CASE(
    "a batch's transfers are right at any size, whether or not the ranks can map each other") {
  const std::string mode = GENERATE("", "waits", "lost_writes", "no_peer_access");
  const std::string transports = GENERATE("cuda_ipc,shm", "tcp");
  if (!mode.empty() && (transports == "tcp" || !has_stand_in())) return;
  CAPTURE(mode, transports);
  run({.size = 3, .settings = {{"cuda_buffer", "64"}, {"transports", transports}}}, [&](Rank& me) {
    setenv("STAND_IN_MODES", mode.c_str(), 1);
    OnGpu gpu(me.rank);
    for (const size_t count : {0, 1, 1023, 1024, 50'000, 1025, 8193, 50'001})
      exchange_all(me, gpu, count, count % 3);
  });
}

TEST_CASE("a batch with a collective sends first, so a ring needs no order") {
  const Arrangement arrangement = GENERATE(processes_together, threads_apart);
  run({.size = 3, .threads = arrangement.threads}, [&](Rank& me) {
    OnGpu gpu(me, arrangement);
    const int left = (me.rank + 2) % 3;
    tutti_options options = gpu.options();
    RANK_OK(tutti_batch_create(me.comm, &options.batch));
    for (const size_t count : {100'000, 0, 3}) {
      int32_t* in = gpu.upload(message_of(me.rank, count));
      int32_t* out = gpu.upload(std::vector<int32_t>(count, -1));
      int32_t* sum = gpu.upload(std::vector{me.rank});
      RANK_OK(tutti_recv(me.comm, out, count, TUTTI_INT32, left, 7, &options, nullptr));
      RANK_OK(tutti_allreduce(me.comm, sum, sum, 1, TUTTI_INT32, TUTTI_SUM, &options, nullptr));
      RANK_OK(tutti_send(me.comm, in, count, TUTTI_INT32, (me.rank + 1) % 3, 7, &options, nullptr));
      RANK_OK(tutti_batch_post(options.batch, nullptr));
      RANK_CHECK(gpu.download(out, count) == message_of(left, count));
      RANK_CHECK(gpu.download(sum, 1).front() == 3);
    }
    RANK_OK(tutti_batch_destroy(options.batch));
  });
}

TEST_CASE("ranks that send before they receive finish, and tags keep their order and pin nothing") {
  run({}, [](Rank& me) {
    OnGpu gpu(me.rank);
    check(me, gpu, {});
    const auto allocations = [] { return STAND_IN(allocations) ? STAND_IN(allocations)() : 0; };
    const size_t before = allocations();
    const tutti_options options = gpu.options();
    const std::array<size_t, 5> counts{300'000, 2, 5000, 700'000, 9};
    for (const int peer : {1 - me.rank, me.rank}) {
      gpu.reuse_pool();
      for (size_t index = 0; index < counts.size(); ++index) {
        RANK_OK(tutti_send(me.comm, gpu.upload(message_of(me.rank, counts[index])), counts[index],
                           TUTTI_INT32, peer, index % 2, &options, nullptr));
      }
      size_t count = 0;
      tutti_dtype dtype = TUTTI_BOOL;
      RANK_OK(tutti_probe(me.comm, &count, &dtype, peer, 0, &options, nullptr));
      RANK_CHECK(count == counts[0] && dtype == TUTTI_INT32);
      for (const size_t index : {1, 3, 0, 2, 4}) {
        int32_t* out = gpu.upload(std::vector<int32_t>(counts[index]));
        RANK_OK(tutti_recv(me.comm, out, counts[index], TUTTI_INT32, peer, index % 2, &options,
                           nullptr));
        RANK_CHECK(gpu.download(out, counts[index]) == message_of(peer, counts[index]));
      }
    }
    RANK_CHECK(allocations() == before);
  });
}

TEST_CASE("a batch of more transfers than one launch takes finishes") {
  run({}, [](Rank& me) {
    OnGpu gpu(me.rank);
    constexpr size_t count = 200;
    int32_t* in = gpu.upload(message_of(me.rank, count));
    int32_t* out = gpu.upload(std::vector<int32_t>(count));
    tutti_options options = gpu.options();
    RANK_OK(tutti_batch_create(me.comm, &options.batch));
    for (size_t index = 0; index < count; ++index) {
      RANK_OK(tutti_recv(me.comm, out + index, 1, TUTTI_INT32, 1 - me.rank, 0, &options, nullptr));
      RANK_OK(tutti_send(me.comm, in + index, 1, TUTTI_INT32, 1 - me.rank, 0, &options, nullptr));
    }
    RANK_OK(tutti_batch_post(options.batch, nullptr));
    RANK_CHECK(gpu.download(out, count) == message_of(1 - me.rank, count));
    RANK_OK(tutti_batch_destroy(options.batch));
  });
}

TEST_CASE("a send ends while its receive's stream is blocked") {
  run({}, [](Rank& me) {
    OnGpu gpu(me.rank);
    check(me, gpu, {});
    int32_t* data = gpu.upload(message_of(me.rank, 100'000));
    const tutti_options options = gpu.options();
    if (me.rank == 0) {
      tutti_work* work = nullptr;
      me.await("posted");
      RANK_OK(tutti_send(me.comm, data, 100'000, TUTTI_INT32, 1, 0, &options, &work));
      RANK_OK(finish(work));
      return me.signal("sent");
    }
    const Gate gate(gpu.stream);
    RANK_OK(tutti_recv(me.comm, data, 100'000, TUTTI_INT32, 0, 0, &options, nullptr));
    me.signal("posted");
    me.await("sent");
    gate.open();
    RANK_CHECK(gpu.download(data, 100'000) == message_of(0, 100'000));
  });
}

TEST_CASE("a message passes between a device and a host, and one that differs fails alone") {
  const size_t count = GENERATE(3, 100'000);
  run({}, [&](Rank& me) {
    std::vector<int32_t> numbers = message_of(1, count);
    if (me.rank == 1) {
      RANK_OK(tutti_send(me.comm, numbers.data(), count - 1, TUTTI_INT32, 0, 0, nullptr, nullptr));
      RANK_OK(tutti_send(me.comm, numbers.data(), count, TUTTI_INT32, 0, 0, nullptr, nullptr));
      RANK_FAILS(tutti_recv(me.comm, numbers.data(), count, TUTTI_INT32, 0, 0, nullptr, nullptr),
                 TUTTI_MISMATCH);
      RANK_OK(tutti_recv(me.comm, numbers.data(), count - 1, TUTTI_INT32, 0, 0, nullptr, nullptr));
      return RANK_CHECK(numbers[0] == message_of(1, 2)[1] && numbers[count - 2] == numbers.back());
    }
    OnGpu gpu(0);
    const tutti_options options = gpu.options();
    int32_t* data = gpu.upload(std::vector<int32_t>(count));
    tutti_work* work = nullptr;
    RANK_OK(tutti_recv(me.comm, data, count, TUTTI_INT32, 1, 0, &options, &work));
    RANK_FAILS(finish(work), TUTTI_MISMATCH, "the message is dropped");
    RANK_CHECK(gpu.download(data, count) == std::vector<int32_t>(count, -1));
    RANK_OK(tutti_recv(me.comm, data, count, TUTTI_INT32, 1, 0, &options, nullptr));
    for (int turn = 0; turn < 2; ++turn) {
      RANK_OK(tutti_send(me.comm, data + 1, count - 1, TUTTI_INT32, 1, 0, &options, nullptr));
    }
  });
}

TEST_CASE("a send from the host waits for an earlier one from the device, if it has the same tag") {
  const size_t count = GENERATE(3, 100'000);
  const bool posts = GENERATE(false, true);
  run({}, [&](Rank& me) {
    std::vector<int32_t> numbers = message_of(2, count);
    const auto send = [&](uint64_t tag, const tutti_options* options = nullptr) {
      tutti_work* work = nullptr;
      const tutti_status status = tutti_send(me.comm, numbers.data(), count, TUTTI_INT32, 1, tag,
                                             options, posts ? &work : nullptr);
      return work != nullptr ? finish(work) : status;
    };
    OnGpu gpu(me.rank);
    check(me, gpu, {});
    if (me.rank == 1) {
      for (const auto& [tag, sender] : {std::pair(7, 2), {0, 1}, {0, 2}}) {
        RANK_OK(tutti_recv(me.comm, numbers.data(), count, TUTTI_INT32, 0, tag, nullptr, nullptr));
        RANK_CHECK(numbers == message_of(sender, count));
      }
      return;
    }
    const tutti_options options = gpu.options();
    const int32_t* data = gpu.upload(message_of(1, count));
    const Gate gate(gpu.stream);
    RANK_OK(tutti_send(me.comm, data, count, TUTTI_INT32, 1, 0, &options, nullptr));
    RANK_OK(send(7));
    const tutti_options brief{.struct_size = sizeof brief, .timeout = 0.02};
    RANK_FAILS(send(0, &brief), TUTTI_TIMEOUT, "stream that has not reached it");
    const std::jthread opener([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      gate.open();
    });
    RANK_OK(send(0));
  });
}

TEST_CASE("destroy waits for the sends of a launched graph") {
  run({}, [](Rank& me) {
    constexpr size_t count = 2000;
    OnGpu gpu(me.rank);
    int32_t* data = gpu.upload(message_of(me.rank, count));
    const tutti_options options = gpu.options();
    if (me.rank == 1) {
      RANK_OK(tutti_recv(me.comm, data, count, TUTTI_INT32, 0, 0, &options, nullptr));
      return RANK_CHECK(gpu.download(data, count) == message_of(0, count));
    }
    const auto send = [&] {
      RANK_OK(tutti_send(me.comm, data, count, TUTTI_INT32, 1, 0, &options, nullptr));
    };
    const Graph never_launched(gpu.stream, send), graph(gpu.stream, send);
    const Gate gate(gpu.stream);
    graph.launch(gpu.stream);
    const std::jthread opener([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      gate.open();
    });
    RANK_OK(me.destroy());
  });
}

TEST_CASE("a kill in the middle of messages that stream fails them, and gives no wrong data") {
  if (!has_stand_in()) return;
  const int victim = GENERATE(0, 1);
  Job job({.settings = patient + Settings{{"cuda_buffer", "64"}}}, [](Rank& me) {
    OnGpu gpu(me.rank);
    constexpr size_t count = 500'000;
    exchange_until_streamed(me, gpu, 2000);
    const tutti_options options = gpu.options();
    me.signal("under way");
    for (int round = 0;; ++round) {
      gpu.reuse_pool();
      int32_t* data = gpu.upload(message_of(me.rank == 0 ? round : -1, count));
      gpu.synchronize();
      tutti_work* work = nullptr;
      RANK_OK(me.rank == 0 ? tutti_send(me.comm, data, count, TUTTI_INT32, 1, 0, &options, &work)
                           : tutti_recv(me.comm, data, count, TUTTI_INT32, 0, 0, &options, &work));
      const tutti_status status = finish(work);
      if (status != TUTTI_OK) RANK_BLAMES(status, 1 - me.rank);
      const bool is_poisoned = status != TUTTI_OK && me.rank == 1;
      RANK_CHECK(gpu.download(data, count) ==
                 (is_poisoned ? std::vector<int32_t>(count, -1) : message_of(round, count)));
      if (status != TUTTI_OK) return;
    }
  });
  job.await("under way", 2);
  sleep_for(60ms);
  job.kill(victim);
  job.finish();
}

}  // namespace
}  // namespace tutti::testing
