// What a forked child inherits: memory from tutti_mem_alloc, and the log callback.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <catch2/catch.hpp>
#include <cstring>
#include <span>

#include "tests/support/job.hpp"

namespace tutti::testing {
namespace {

constexpr size_t mebibyte = size_t{1} << 20;
const JobOptions one_process{.size = 1, .init = false};

std::span<char> allocate_filled(size_t bytes, char value) {
  void* memory = nullptr;
  RANK_OK(tutti_mem_alloc(bytes, &memory));
  std::memset(memory, value, bytes);
  return {static_cast<char*>(memory), bytes};
}

bool is_filled(std::span<const char> bytes, char value) {
  return bytes[0] == value && std::memcmp(bytes.data(), &bytes[1], bytes.size() - 1) == 0;
}

// write() fails with EFAULT where a read in user code would raise SIGSEGV.
bool is_readable(const char* byte) {
  std::array<int, 2> ends{};
  RANK_CHECK(pipe(ends.data()) == 0);
  const bool readable = write(ends[1], byte, 1) == 1;
  for (const int end : ends) close(end);
  return readable;
}

pid_t start_child(const std::function<void()>& body) {
  const pid_t child = fork();
  RANK_CHECK(child >= 0);
  if (child != 0) return child;
  body();
  _exit(0);
}

void finish_child(pid_t child) {
  int status = -1;
  RANK_CHECK(waitpid(child, &status, 0) == child && status == 0, "status {}", status);
}

void count_warnings(int& count) {
  const auto note = [](void* context, tutti_log_level level, const char* text) {
    *static_cast<int*>(context) += level == TUTTI_LOG_WARN && contains(text, "forked child");
  };
  RANK_OK(tutti_set_log_callback(note, &count));
}

TEST_CASE("a forked child has allocations as they were at the fork, and its writes stay its own") {
  run(one_process, [](Rank& me) {
    const std::span changed = allocate_filled(10, 1);
    const std::span freed = allocate_filled(mebibyte + 1, 2);
    const std::span kept = allocate_filled(5000, 3);
    const pid_t child = start_child([&] {
      me.await("changed");
      RANK_CHECK(is_filled(changed, 1) && is_filled(freed, 2) && is_filled(kept, 3));
      std::ranges::fill(kept, 4);
      RANK_OK(tutti_mem_free(changed.data()));
      RANK_FAILS(tutti_mem_free(changed.data()), TUTTI_INVALID_ARGUMENT);

      const std::span own = allocate_filled(10, 5);
      const pid_t grandchild = start_child([&] {
        me.await("changed again");
        RANK_CHECK(is_filled(kept, 4) && is_filled(own, 5));
        RANK_OK(tutti_mem_free(kept.data()));
        RANK_OK(tutti_mem_free(own.data()));
      });
      kept[0] = own[0] = 6;
      me.signal("changed again");
      finish_child(grandchild);
      RANK_OK(tutti_mem_free(kept.data()));
    });
    std::ranges::fill(changed, 7);
    RANK_OK(tutti_mem_free(freed.data()));
    allocate_filled(mebibyte, 8);
    me.signal("changed");
    finish_child(child);
    RANK_CHECK(is_filled(changed, 7) && is_filled(kept, 3));
  });
}

TEST_CASE("beyond 64 MiB the largest allocations are absent from a child, with one warning") {
  run(one_process, [](Rank&) {
    int warnings = 0;
    count_warnings(warnings);
    const std::span large = allocate_filled(63 * mebibyte, 1);
    const std::span small = allocate_filled(mebibyte, 2);
    finish_child(start_child([&] { RANK_CHECK(is_filled(large, 1) && is_filled(small, 2)); }));
    RANK_CHECK(warnings == 0);

    const std::span last = allocate_filled(1, 3);
    for (int round = 0; round < 2; ++round) {
      finish_child(start_child([&] {
        RANK_CHECK(is_filled(small, 2) && last[0] == 3);
        // Other memory must not appear at the address either.
        allocate_filled(mebibyte, 4);
        RANK_CHECK(mmap(large.data(), large.size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1,
                        0) != large.data());
        RANK_CHECK(!is_readable(large.data()) && !is_readable(&large.back()));
        RANK_OK(tutti_mem_free(large.data()));
      }));
      RANK_CHECK(warnings == 1 && is_filled(large, 1));
    }
  });
}

TEST_CASE("the copy of the input that survive=1 keeps does not count towards a child's 64 MiB",
          "[slow]") {
  run({.settings = {{"survive", "1"}}}, [](Rank& me) {
    int warnings = 0;
    count_warnings(warnings);
    std::vector<char> input(mebibyte);
    RANK_OK(tutti_allreduce(me.comm, input.data(), input.data(), input.size(), TUTTI_INT8,
                            TUTTI_MAX, nullptr, nullptr));
    const std::span all = allocate_filled(64 * mebibyte, char(me.rank));
    finish_child(start_child([&] { RANK_CHECK(is_filled(all, char(me.rank))); }));
    RANK_CHECK(warnings == 0);

    // After the fork, peers can still read the parent's memory directly.
    const std::span block = all.first(4 * mebibyte);
    std::ranges::fill(block, char(10 + me.rank));
    std::vector<char> sum(block.size());
    RANK_OK(tutti_allreduce(me.comm, block.data(), sum.data(), sum.size(), TUTTI_INT8, TUTTI_SUM,
                            nullptr, nullptr));
    RANK_CHECK(is_filled(sum, 21));
    RANK_OK(tutti_set_log_callback(nullptr, nullptr));
  });
}

TEST_CASE("a forked child keeps the log callback") {
  run(one_process, [](Rank&) {
    int lines = 0;
    const auto count = [](void* context, tutti_log_level, const char*) {
      ++*static_cast<int*>(context);
    };
    RANK_OK(tutti_set_log_callback(count, &lines));
    finish_child(start_child([&] {
      tutti_comm* comm = nullptr;
      const Settings alone{{"rank", "0"}, {"size", "1"}, {"log", "debug"}};
      RANK_OK(tutti_comm_init(make_config(alone).get(), &comm));
      RANK_OK(tutti_comm_destroy(comm));
      RANK_CHECK(lines > 0);
    }));
  });
}

}  // namespace
}  // namespace tutti::testing
