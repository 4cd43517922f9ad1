// What <tutti/transport.hpp> promises, checked on every transport alike. With the variable
// TRANSPORT_UNDER_TEST, which is a module's name or path, the suite runs on that module instead.
// FLIGHT_BYTES then tells its links that their path is long.
// With ONLY_PROCESSES, the suite leaves out the runs between threads.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <catch2/catch.hpp>
#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "lib/modules/regions.hpp"
#include "lib/os/heap.hpp"
#include "tests/transports/ends.hpp"
#include "transports/shm/shm.hpp"
#include "transports/tcp/tcp.hpp"

namespace tutti::testing {
namespace {

using namespace std::chrono_literals;

std::vector<Subject> subjects() {
  if (const char* name = std::getenv("TRANSPORT_UNDER_TEST")) {
    const char* flight = std::getenv("FLIGHT_BYTES");
    return {module_subject(name, flight != nullptr ? std::stoul(flight) : 0)};
  }
  const auto shm = [](const char* name, ShmOptions options) {
    return Subject{name, [=] { return link_maker_of(make_shm_transport(options)); }, true, 1,
                   options};
  };
  const auto tcp = [] { return link_maker_of(make_tcp_transport()); };
  return {shm("shm", {}),
          shm("shm with single copies, about to wrap", {SingleCopy::always, UINT32_MAX - 2}),
          {"tcp", tcp},
          {"tcp on three connections", tcp, false, 3},
          {"tcp with TLS", link_maker_with_tls},
          {"tcp with TLS on three connections", link_maker_with_tls, false, 3}};
}

void between_processes(const std::function<void(Scene)>& test) {
  for (const Subject& subject : subjects()) {
    INFO(subject.name);
    REQUIRE_NOTHROW(test({subject}));
  }
}

void everywhere(int links, const std::function<void(End&)>& body) {
  between_processes([&](const Scene& scene) {
    run_ends({scene.subject, false, links}, body);
    if (std::getenv("ONLY_PROCESSES") == nullptr) run_ends({scene.subject, true, links}, body);
  });
}

// Every order of magnitude is as likely, and half of the sizes lie at or next to a power of two.
size_t size_of_message(uint64_t seed) {
  std::mt19937_64 random(seed);
  const size_t power = max_message_bytes >> random() % 19;
  const size_t size = random() % 2 == 0 ? power - 1 + random() % 3 : random() % (power + 1);
  return std::min(size, max_message_bytes);
}

class Pages {
 public:
  Pages() { map(nullptr, 0); }
  Pages(const Pages&) = delete;
  ~Pages() { munmap(bytes.data(), bytes.size()); }

  // Other pages, at the same address.
  void replace() { map(bytes.data(), MAP_FIXED); }
  void fill(uint64_t seed) const { std::ranges::copy(pattern(seed, bytes.size()), bytes.data()); }

  std::span<std::byte> bytes;

 private:
  void map(void* address, int flags) {
    void* memory = mmap(address, max_message_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    RANK_CHECK(memory != MAP_FAILED);
    bytes = {static_cast<std::byte*>(memory), max_message_bytes};
  }
};

void receive_into(const End& end, std::span<std::byte> target, uint64_t signature) {
  const std::byte* data = nullptr;
  RANK_CHECK(end.sleep_until(true, [&] { return (data = end.try_read(0, target.data())); }));
  end.check_and_release(0, data, signature, target.size());
}

void lend_and_wait(const End& end, std::span<std::byte> bytes, uint64_t signature) {
  RANK_CHECK(end.sleep_until(false, [&] { return end.link().has_room(bytes.size()); }));
  end.put(0, signature, bytes, Way::lend);
  RANK_CHECK(end.sleep_until(false, [&] { return !end.link().busy(); }));
}

TEST_CASE("messages of every size arrive whole and in order, in both directions at once") {
  constexpr uint64_t count = 200;
  everywhere(1, [](End& end) {
    const uint64_t mine = uint64_t(end.me.rank) << 63;
    const uint64_t theirs = mine ^ uint64_t { 1 } << 63;
    constexpr std::byte guard{0x5a};
    std::deque<std::vector<std::byte>> lent;
    std::vector<std::byte> target(max_message_bytes + 16, guard);
    uint64_t sent = 0;
    uint64_t received = 0;
    const auto try_send = [&] {
      const size_t size = size_of_message(mine + sent);
      if (sent == count || !end.link().has_room(size)) return false;
      if (!end.link().busy()) lent.clear();
      end.put(0, mine + sent, lent.emplace_back(pattern(mine + sent, size)), Way(sent % 3));
      ++sent;
      return true;
    };
    const auto try_receive = [&] {
      if (received == count) return false;
      const size_t size = size_of_message(theirs + received);
      std::byte* start = &target[1 + received % 8];
      const std::byte* data = end.try_read(0, received % 5 == 0 ? nullptr : start);
      if (data == nullptr) return false;
      end.check_and_release(0, data, theirs + received++, size);
      RANK_CHECK(start[-1] == guard && start[size] == guard, "a fetch overran its target");
      std::fill_n(start, size, guard);
      return true;
    };
    while (sent < count || received < count) {
      RANK_CHECK(end.sleep_until(received < count, [&] { return try_send() || try_receive(); }));
    }
    RANK_CHECK(end.sleep_until(false, [&] { return !end.link().busy(); }));
  });
}

TEST_CASE("a sleeper is woken by each message") {
  everywhere(1, [](End& end) {
    for (uint64_t round = 0; round < 300; ++round) {
      if (end.first()) end.send(round, round);
      end.receive(round, round);
      if (!end.first()) end.send(round, round);
    }
  });
}

TEST_CASE("an idle link lets its owner sleep") {
  everywhere(1, [](End& end) {
    if (end.first()) {
      end.receive(1, 8);
      std::this_thread::sleep_for(100ms);
      return end.send(2, 8);
    }
    end.send(1, 8);
    int looks = 0;
    RANK_CHECK(end.sleep_until(true, [&] { return ++looks, end.link().peek() != nullptr; }));
    RANK_CHECK(looks < 50, "it was woken {} times", looks / 2);
    end.receive(2, 8);
  });
}

TEST_CASE("the promised depth and window need no help from the reader") {
  constexpr int links = 3;
  constexpr int count = links * link_depth;
  const size_t size = GENERATE(size_t{1}, window_bytes / count, max_message_bytes);
  const Way way = GENERATE(Way::copy, Way::lend);
  const int fitting = static_cast<int>(std::min<size_t>(count, window_bytes / size));
  everywhere(links, [=](End& end) {
    if (end.first()) {
      std::deque<std::vector<std::byte>> lent;
      for (int number = 0; number < fitting; ++number) {
        RANK_CHECK(end.link(number / link_depth).has_room(size), "for message {}", number);
        end.put(number / link_depth, number, lent.emplace_back(pattern(number, size)), way);
      }
      end.me.signal("sent");
      RANK_CHECK(end.sleep_until(false, [&] {
        return !end.link(0).busy() && !end.link(1).busy() && !end.link(2).busy();
      }));
    } else {
      end.me.await("sent");
      // The last link is read first, so no link may wait behind another.
      for (int link = links; link-- > 0;) {
        const int last = std::min(fitting, (link + 1) * link_depth);
        for (int number = link * link_depth; number < last; ++number) {
          end.receive(number, size, link);
        }
      }
    }
    end.finish_sending();
    end.me.meet("done");
  });
}

TEST_CASE("the depth stays available while the reader holds messages") {
  everywhere(1, [](End& end) {
    // The reader never releases a message before it knows that the next three have been sent.
    constexpr uint64_t count = 150;
    for (uint64_t number = 0; number < count; ++number) {
      if (end.first()) {
        end.send(number, 100);
        end.me.signal("sent");
      } else {
        end.me.await("sent", static_cast<int>(std::min(number + link_depth, count)));
        end.receive(number, 100);
      }
    }
  });
}

TEST_CASE("a link whose reader lags fills up, names it, and wakes the sender when there is room") {
  const size_t size = GENERATE(size_t{3000}, max_message_bytes);
  everywhere(1, [=](End& end) {
    if (!end.first()) {
      const uint64_t count = std::stoul(end.me.await("full"));
      for (uint64_t number = 0; number <= count; ++number) end.receive(number, size);
      return;
    }
    uint64_t count = 0;
    for (; end.link().has_room(size); ++count) {
      RANK_CHECK(count * size < 32 * window_bytes, "the queue has no bound");
      std::vector<std::byte> bytes = pattern(count, size);
      end.put(0, count, bytes, Way::copy);
    }
    RANK_CHECK(&end.link().blocked_by() == &end.link());
    end.me.signal("full", std::to_string(count));
    end.send(count, size);
  });
}

TEST_CASE("a message that was delivered while it was being fetched outlasts its sender") {
  everywhere(1, [](End& end) {
    if (end.first()) {
      end.send(0, max_message_bytes);
      end.finish_sending();
      end.close();
      return end.me.signal("gone");
    }
    RANK_CHECK(end.sleep_until(true, [&] { return end.link().peek() != nullptr; }));
    // A link that moves the bytes by itself does so now, and one that does not is asked again.
    for (int looks = 0; end.me.board.count("gone") == 0; ++looks) {
      if (looks % 200 == 0 && end.link().peek()->data == nullptr) end.link().fetch(nullptr);
      if (looks == 400) break;
      std::vector<pollfd> entries;
      end.link().arm(true, entries);
      std::this_thread::sleep_for(500us);
      end.link().disarm(true);
    }
    if (!end.link().closed()) {
      std::vector<pollfd> entries;
      end.link().arm(true, entries);
      end.link().disarm(true);
    }
    end.receive(0, max_message_bytes);
  });
}

TEST_CASE("a block goes on to further links from where the first one left it") {
  constexpr size_t links = 3;
  everywhere(links, [](End& end) {
    for (uint64_t number = 0; number < 60; ++number) {
      const size_t size = size_of_message(number);
      if (!end.first()) {
        for (size_t link = 0; link < links; ++link) end.receive(number, size, link);
        continue;
      }
      const auto on_all = [&](const auto& holds) {
        return end.sleep_until(false, [&] { return holds(0) && holds(1) && holds(2); });
      };
      RANK_CHECK(on_all([&](size_t link) { return end.link(link).has_room(size); }));
      const std::vector<std::byte> bytes = pattern(number, size);
      const std::byte* source = bytes.data();
      if (number % 2 == 0) {
        source = end.link().send(number, bytes, Lending::copy);
      } else {
        std::byte* slot = end.link().reserve(size);
        std::ranges::copy(bytes, slot);
        source = end.link().send(number, {slot, size}, Lending::copy);
      }
      for (size_t link = 1; link < links; ++link) {
        source = end.link(link).send(number, {source, size}, Lending::copy);
      }
      RANK_CHECK(on_all([&](size_t link) { return !end.link(link).busy(); }));
    }
    end.finish_sending();
    end.me.meet("done");
  });
}

TEST_CASE("links that share no window are used by several threads at once") {
  constexpr size_t links = 3;
  between_processes([](Scene scene) {
    scene.links = links;
    scene.window = 0;
    run_ends(scene, [](End& end) {
      std::vector<std::jthread> threads;
      for (size_t index = 0; index < links; ++index) {
        threads.emplace_back([own = end.take_link(), index] {
          for (uint64_t number = 100 * index; number < 100 * index + 40; ++number) {
            if (own->first()) own->send(number, size_of_message(number), Way(number % 3));
            own->receive(number, size_of_message(number));
            if (!own->first()) own->send(number, size_of_message(number), Way(number % 3));
          }
          own->finish_sending();
          own->close();
        });
      }
    });
  });
}

TEST_CASE("memory that is mapped again at the same address is not taken for the old") {
  everywhere(1, [](End& end) {
    Pages pages;
    for (uint64_t round = 0; round < 4; ++round) {
      if (end.first()) {
        pages.fill(round);
        lend_and_wait(end, pages.bytes, round);
      } else {
        receive_into(end, pages.bytes, round);
      }
      pages.replace();
    }
  });
}

TEST_CASE("memory from the library's heap is lent and filled, also after it has been freed") {
  everywhere(1, [](End& end) {
    Heap& heap = per_process<Heap>();
    for (uint64_t round = 0; round < 6; ++round) {
      const size_t offset = round * 100'001;
      auto* memory = static_cast<std::byte*>(heap.allocate(offset + max_message_bytes));
      const std::span bytes(memory + offset, max_message_bytes - round);
      per_process<Regions>().add({memory, offset + max_message_bytes}, Regions::Origin::allocated);
      for (const uint64_t signature : {2 * round, 2 * round + 1}) {
        if (end.first()) {
          std::ranges::copy(pattern(signature, bytes.size()), bytes.data());
          lend_and_wait(end, bytes, signature);
        } else {
          receive_into(end, bytes, signature);
        }
      }
      RANK_CHECK(per_process<Regions>().remove(memory, Regions::Origin::allocated));
      RANK_CHECK(heap.free(memory));
    }
  });
}

TEST_CASE("what was delivered can be received after the sender has gone") {
  everywhere(1, [](End& end) {
    constexpr std::array<size_t, link_depth> sizes{0, 8, 1000, 5000};
    if (!end.first()) end.send(9, 8);  // It is never read, which must not cost the others.
    end.me.meet("ready");
    if (end.first()) {
      for (const size_t size : sizes) end.send(size, size);
      // A transport may need its reader's help to deliver, but not the release of anything.
      end.finish_sending();
      end.close();
      return end.me.signal("gone");
    }
    end.sleep_until(true, [&] { return end.link().peek() != nullptr; });
    for (int wait = 0; wait < 200 && end.me.board.count("gone") == 0; ++wait) {
      std::this_thread::sleep_for(1ms);
    }
    for (const size_t size : sizes) end.receive(size, size);
    RANK_CHECK(!end.sleep_until(true, [&] { return end.link().peek() != nullptr; }));
    end.close();
  });
}

TEST_CASE("the death of a peer closes the link and wakes whoever waits for it") {
  const bool receiving = GENERATE(true, false);
  between_processes([=](const Scene& scene) {
    const auto job = start_ends(scene, [=](End& end) {
      end.me.meet("linked");
      if (!end.first()) end.me.await("never");
      std::vector<std::byte> bytes = pattern(0, max_message_bytes);
      const auto advance = [&] {
        if (receiving) return end.link().peek() != nullptr;
        while (!end.link().closed() && end.link().has_room(bytes.size())) {
          end.put(0, 0, bytes, Way::lend);
        }
        return false;
      };
      advance();
      end.me.signal("waiting");
      RANK_CHECK(!end.sleep_until(receiving, advance));
      end.close();
    });
    job->await("waiting");
    job->kill(1);
    job->finish();
  });
}

TEST_CASE("a reader never succeeds with bytes that were changed after their withdrawal") {
  const bool from_heap = GENERATE(false, true);
  const bool early = GENERATE(false, true);
  everywhere(1, [=](End& end) {
    const Pages pages;
    if (end.first()) {
      void* memory = from_heap ? per_process<Heap>().allocate(max_message_bytes) : nullptr;
      const std::span bytes(from_heap ? static_cast<std::byte*>(memory) : pages.bytes.data(),
                            max_message_bytes);
      std::ranges::copy(pattern(7, bytes.size()), bytes.data());
      RANK_CHECK(end.link().has_room(bytes.size()));
      end.put(0, 7, bytes, Way::lend);
      end.me.meet("lent");
      end.close();
      std::ranges::fill(bytes, std::byte{0xee});
      end.me.meet("withdrawn");
      return end.me.meet("read");
    }
    end.me.meet("lent");
    if (!early) end.me.meet("withdrawn");
    const std::byte* data = nullptr;
    if (end.sleep_until(true, [&] { return (data = end.try_read(0, pages.bytes.data())); })) {
      const std::vector<std::byte> seen(data, data + max_message_bytes);
      RANK_CHECK(!end.link().release() || seen == pattern(7, max_message_bytes));
    }
    end.close();
    if (early) end.me.meet("withdrawn");
    end.me.meet("read");
  });
}

TEST_CASE("nothing is written to a target once its link has been destroyed") {
  everywhere(1, [](End& end) {
    const Pages pages;
    if (end.first()) {
      pages.fill(3);
      RANK_CHECK(end.link().has_room(pages.bytes.size()));
      end.put(0, 3, pages.bytes, Way::lend);
      end.sleep_until(true, [&] { return end.link().peek() != nullptr; });
      end.close();
      return end.me.meet("closed");
    }
    RANK_CHECK(end.sleep_until(true, [&] { return end.link().peek() != nullptr; }));
    end.try_read(0, pages.bytes.data());
    end.close();
    std::ranges::fill(pages.bytes, std::byte{});
    end.me.meet("closed");
    std::this_thread::sleep_for(20ms);
    RANK_CHECK(std::ranges::all_of(pages.bytes, [](std::byte one) { return one == std::byte{}; }));
  });
}

TEST_CASE("a link works on after a fork") {
  between_processes([](const Scene& scene) {
    run_ends(scene, [](End& end) {
      const Pages pages;
      for (uint64_t round = 0; round < 4; ++round) {
        // The child stays for the round, so the parent's writes meet pages that both map.
        const pid_t child = fork();
        if (child == 0) _exit(pause());
        if (end.first() == (round % 2 == 0)) {
          pages.fill(round);
          lend_and_wait(end, pages.bytes, round);
          end.send(round, 2000);
        } else {
          receive_into(end, pages.bytes, round);
          end.receive(round, 2000);
        }
        RANK_CHECK(child > 0 && kill(child, SIGKILL) == 0 && waitpid(child, nullptr, 0) == child);
      }
    });
  });
}

TEST_CASE("a built-in link refuses a message for which it has no room") {
  if (std::getenv("TRANSPORT_UNDER_TEST") != nullptr) return;  // A module need not.
  everywhere(1, [](End& end) {
    if (!end.first()) return void(end.me.await("refused"));
    const std::vector<std::byte> bytes(max_message_bytes);
    while (end.link().has_room(bytes.size())) end.link().send(0, bytes, Lending::copy);
    std::string refusal;
    try {
      end.link().reserve(bytes.size());
    } catch (const Failure& failure) {
      refusal = failure.what();
    }
    RANK_CHECK(contains(refusal, "internal error") && contains(refusal, "room"), "{}", refusal);
    end.close();
    end.me.signal("refused");
  });
}

}  // namespace
}  // namespace tutti::testing
