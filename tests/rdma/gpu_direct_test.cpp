// Verbs links that move a GPU's memory. The cases tagged [gpu_direct] need the dma-buf stand-in.
#include <sys/mman.h>

#include <catch2/catch.hpp>

#include "tests/rdma/counters.hpp"
#include "tests/transports/ends.hpp"

namespace tutti::testing {
namespace {

// A touch of its addresses faults, so the tests reach its bytes through the file.
class PretendGpu {
 public:
  static constexpr size_t bytes = 2 * mebi;

  PretendGpu() { RANK_CHECK(addresses_ != MAP_FAILED && ftruncate(file_.get(), bytes) == 0); }
  PretendGpu(const PretendGpu&) = delete;
  ~PretendGpu() { munmap(addresses_, bytes); }

  [[nodiscard]] uint64_t at(size_t offset) const {
    return reinterpret_cast<uintptr_t>(addresses_) + offset;
  }
  [[nodiscard]] DeviceMemory memory() const { return {at(0), bytes, file_.get()}; }

  void write(size_t offset, const std::vector<std::byte>& data) const {
    RANK_CHECK(pwrite(file_.get(), data.data(), data.size(), offset) == std::ssize(data));
  }
  [[nodiscard]] std::vector<std::byte> read(size_t offset, size_t size) const {
    std::vector<std::byte> data(size);
    RANK_CHECK(pread(file_.get(), data.data(), size, offset) == std::ssize(data));
    return data;
  }

 private:
  testing::Descriptor file_{memfd_create("gpu", 0), "memfd_create"};
  void* addresses_ = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
};

struct GpuEnd {
  void attach(size_t index = 0) const { RANK_CHECK(end.link(index).attach(gpu.memory())); }

  // Lends pattern(signature, size), which it first puts at the offset.
  void lend(uint64_t signature, size_t size, size_t offset, size_t index = 0) const {
    gpu.write(offset, pattern(signature, size));
    RANK_CHECK(end.sleep_until(false, [&] { return end.link(index).has_room(size); }));
    end.link(index).send_from_device(signature, gpu.at(offset), size);
    RANK_CHECK(end.link(index).busy());
  }

  void take(uint64_t signature, size_t size, size_t offset, size_t index = 0) const {
    Link& link = end.link(index);
    const Message& message = await_message(index);
    RANK_CHECK(message.signature == signature && message.size == size && message.data == nullptr,
               "message {} of {} bytes", signature, size);
    RANK_CHECK(end.sleep_until(true, [&] { return link.fetch_to_device(gpu.at(offset)); }), "{}",
               link.why_closed());
    RANK_CHECK(link.fetch_to_device(gpu.at(offset)) && link.peek()->data == nullptr);
    RANK_CHECK(gpu.read(offset, size) == pattern(signature, size), "in message {}", signature);
    RANK_CHECK(link.release());
  }

  const Message& await_message(size_t index = 0) const {
    RANK_CHECK(end.sleep_until(true, [&] { return end.link(index).peek() != nullptr; }));
    return *end.link(index).peek();
  }

  void await_idle(size_t index = 0) const {
    RANK_CHECK(end.sleep_until(false, [&] { return !end.link(index).busy(); }));
  }

  // An ordinary message, after which the link may still be busy with earlier ones.
  void put(uint64_t signature, size_t size) const {
    std::vector<std::byte> bytes = pattern(signature, size);
    RANK_CHECK(end.sleep_until(false, [&] { return end.link().has_room(size); }));
    end.put(0, signature, bytes, Way::copy);
  }

  End& end;
  PretendGpu gpu;
};

std::unique_ptr<Job> start_gpu_ends(const std::function<void(const GpuEnd&)>& body,
                                    size_t flight_bytes = 0, int links = 1) {
  const Scene scene{.subject = module_subject("verbs", flight_bytes), .links = links, .window = 0};
  return start_ends(scene, [&](End& end) {
    const GpuEnd mine{end};
    body(mine);
    end.finish_sending();
    end.close();  // The memory must outlive the links.
  });
}

void pass_ordinary_messages(const GpuEnd& mine) {
  for (const size_t size : {size_t{8}, max_message_bytes}) {
    mine.end.first() ? mine.end.send(size, size) : mine.end.receive(size, size);
  }
}

bool is_refused(const std::function<void()>& call) {
  try {
    call();
  } catch (const Failure&) {
    return true;
  }
  return false;
}

TEST_CASE("a device without dma-buf refuses GPU memory, and the link works on", "[.verbs]") {
  start_gpu_ends([](const GpuEnd& mine) {
    RANK_CHECK(!mine.end.link().attach(mine.gpu.memory()));
    pass_ordinary_messages(mine);
  })->finish();
}

TEST_CASE("GPU memory that cannot be registered is refused, and the link works on",
          "[.gpu_direct]") {
  start_gpu_ends([](const GpuEnd& mine) {
    const auto [start, bytes, file] = mine.gpu.memory();
    const size_t at_rest = pinned_bytes();
    RANK_CHECK(!mine.end.link().attach({start, bytes, -1}));
    RANK_CHECK(!mine.end.link().attach({start + 8, bytes, file}));
    RANK_CHECK(!mine.end.link().attach({start, 2 * bytes, file}));
    RANK_CHECK(pinned_bytes() == at_rest);
    pass_ordinary_messages(mine);
  })->finish();
}

TEST_CASE("GPU messages pass both ways at once, among ordinary ones", "[.gpu_direct]") {
  const size_t flight_bytes = GENERATE(size_t{0}, 4 * mebi);
  const auto body = [](const GpuEnd& mine) {
    mine.attach();
    const uint64_t own = mine.end.first() ? 0 : 1000;
    const uint64_t other = 1000 - own;
    for (const size_t size : {size_t{32} << 10, size_t{33'333}, size_t{100'001},
                              max_message_bytes - 1, max_message_bytes}) {
      mine.put(own + size, 24);
      mine.lend(own + size + 1, size, 0);
      mine.lend(own + size + 2, size, mebi / 2 + 3);
      mine.put(own + size + 3, 0);
      mine.end.receive(other + size, 24);
      mine.take(other + size + 1, size, mebi + 1);
      mine.take(other + size + 2, size, PretendGpu::bytes - size);
      mine.end.receive(other + size + 3, 0);
      mine.await_idle();
    }
    RANK_CHECK(mine.gpu.read(mebi, 1)[0] == std::byte{});
    RANK_CHECK(mine.gpu.read(mebi + 1 + max_message_bytes, 1)[0] == std::byte{});
  };
  start_gpu_ends(body, flight_bytes)->finish();
}

TEST_CASE("GPU messages keep their order while the ring wraps", "[.gpu_direct]") {
  const size_t flight_bytes = GENERATE(size_t{0}, 4 * mebi);
  const auto body = [](const GpuEnd& mine) {
    constexpr size_t size = 32 << 10;
    mine.attach();
    for (uint64_t number = 0; number < PretendGpu::bytes / size; ++number) {
      const size_t offset = number * size;
      mine.end.first() ? mine.lend(number, size, offset) : mine.take(number, size, offset);
      mine.end.first() ? mine.put(number, 5000) : mine.end.receive(number, 5000);
    }
    mine.await_idle();
  };
  start_gpu_ends(body, flight_bytes)->finish();
}

TEST_CASE("a GPU message comes by reference through a ring that could hold it", "[.gpu_direct]") {
  const auto body = [](const GpuEnd& mine) {
    constexpr size_t size = max_message_bytes;
    mine.attach();
    for (uint64_t number = 0; number < 8; ++number) {
      if (mine.end.first()) {
        mine.end.send(number, size);
        mine.lend(number, size, 0);
        mine.await_idle();
      } else {
        RANK_CHECK(number < 4 || mine.await_message().data != nullptr, "the ring has not grown");
        mine.end.receive(number, size);
        mine.take(number, size, 0);
      }
    }
  };
  start_gpu_ends(body, 4 * mebi)->finish();
}

TEST_CASE("links share the registration of GPU memory, and the last drops it", "[.gpu_direct]") {
  const auto body = [](const GpuEnd& mine) {
    constexpr size_t rails = 2;
    const size_t at_rest = pinned_bytes();
    const auto copies = [&] { return (pinned_bytes() + mebi - at_rest) / PretendGpu::bytes; };
    mine.attach(1);
    mine.attach(2);
    RANK_CHECK(copies() == rails, "{}", copies());
    mine.end.take_link()->close();
    mine.end.first() ? mine.lend(1, 40'000, 0, 1) : mine.take(1, 40'000, 0, 1);
    mine.await_idle(1);
    mine.end.finish_sending();
    mine.end.me.meet("passed");
    RANK_CHECK(copies() == rails, "{}", copies());
    mine.end.take_link()->close();
    RANK_CHECK(copies() == 0, "{}", copies());
  };
  start_gpu_ends(body, 0, 3)->finish();
}

TEST_CASE("a message that does not lie within the GPU memory is refused", "[.gpu_direct]") {
  start_gpu_ends([](const GpuEnd& mine) {
    constexpr size_t size = 64 << 10;
    Link& link = mine.end.link();
    const auto refuses = [&](uint64_t address) {
      return is_refused([&] {
        mine.end.first() ? link.send_from_device(0, address, size)
                         : void(link.fetch_to_device(address));
      });
    };
    if (mine.end.first()) RANK_CHECK(link.has_room(size) && refuses(mine.gpu.at(0)));
    mine.attach();
    if (mine.end.first()) {
      mine.lend(1, size, 0);
      mine.put(2, 100);
      RANK_CHECK(link.has_room(size));
      RANK_CHECK(is_refused([&] { link.send_from_device(0, mine.gpu.at(0), mebi); }));
    } else {
      mine.await_message();
    }
    for (const uint64_t address : {mine.gpu.at(0) - 1, mine.gpu.at(PretendGpu::bytes - size + 1),
                                   mine.gpu.at(PretendGpu::bytes), uint64_t{0}, UINT64_MAX}) {
      RANK_CHECK(refuses(address), "{:#x}", address);
    }
    if (mine.end.first()) return mine.await_idle();
    mine.take(1, size, 0);
    // Only a CPU could copy a message that came with its bytes.
    mine.await_message();
    RANK_CHECK(refuses(mine.gpu.at(0)));
    mine.end.receive(2, 100);
  })->finish();
}

TEST_CASE("a GPU message is not fetched once its sender has withdrawn it", "[.gpu_direct]") {
  start_gpu_ends([](const GpuEnd& mine) {
    mine.attach();
    mine.end.first() ? mine.lend(1, max_message_bytes, 0) : void(mine.await_message());
    mine.end.me.meet("lent");
    if (mine.end.first()) mine.end.close();
    mine.end.me.meet("withdrawn");
    if (mine.end.first()) return;
    Link& link = mine.end.link();
    RANK_CHECK(!mine.end.sleep_until(true, [&] { return link.fetch_to_device(mine.gpu.at(0)); }));
  })->finish();
}

TEST_CASE("the peer's death ends the wait for a GPU message", "[.gpu_direct]") {
  const bool sender_dies = GENERATE(false, true);
  const auto job = start_gpu_ends([=](const GpuEnd& mine) {
    mine.attach();
    const bool sending = mine.end.first() != sender_dies;
    sending ? mine.lend(1, max_message_bytes, 0) : void(mine.await_message());
    mine.end.me.signal("lent");
    mine.end.me.await("dead");
    Link& link = mine.end.link();
    RANK_CHECK(!mine.end.sleep_until(
        !sending, [&] { return sending ? !link.busy() : link.fetch_to_device(mine.gpu.at(0)); }));
    RANK_CHECK(link.closed());
  });
  job->await("lent", 2);
  job->kill(1);
  job->wait(1);
  job->signal("dead");
  job->finish();
}

}  // namespace
}  // namespace tutti::testing
