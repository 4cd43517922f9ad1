#include "lib/gpu/device.hpp"

#include <shared_mutex>

#include "lib/gpu/calls.hpp"
#include "lib/gpu/parcels.hpp"
#include "lib/modules/loader.hpp"
#include "lib/os/log.hpp"
#include "lib/os/thread.hpp"

namespace tutti::device {
namespace {

// A GPU cannot wake a thread without holding up its stream, so those who wait for it poll.
constexpr double shortest_pause = 20e-6;
constexpr double longest_pause = 1e-3;
constexpr double longest_pause_with_data = 100e-6;  // While data passes through the steward.
constexpr double spin_seconds = 200e-6;
constexpr int pauses_before_parking = 16;

std::optional<int> owner_of(Address start) {
  const cuda::PointerInfo where = load_cuda().locate(start);
  if (!where.known) refuse("the buffer at {:#x} is not CUDA memory", start);
  return where.owner;
}

// The one device that owns buffers of the work, if any does.
std::optional<int> owner_of(const Work& work) {
  std::optional<int> owner;
  Address last = 0;
  const auto visit = [&](Extent buffer) {
    if (buffer.size == 0 || std::exchange(last, buffer.start) == buffer.start) return;
    const std::optional<int> its = owner_of(buffer.start);
    if (its && owner && its != owner) refuse("buffers lie on CUDA devices {} and {}", *owner, *its);
    if (its) owner = its;
  };
  const Communicator& comm = work.communicator();
  for (const Operation& operation : work.operations()) {
    const Layout layout(operation, comm.rank(), comm.size());
    const int own = layout.blocks() == 1 ? 0 : comm.rank();
    for (int block = 0; block < layout.blocks(); ++block) {
      if (block != own && !operation.call.uneven) continue;
      visit(layout.input(block));
      visit(layout.output(block));
    }
  }
  for (const Transfer& transfer : work.transfers()) {
    visit({address_of(transfer.block.data), transfer.block.count});
  }
  return owner;
}

// A communicator's use of one GPU. calls.hpp says why it has two threads.
class Engine final : public GpuEngine {
 public:
  Engine(Communicator& comm, cuda::Gpu& gpu)
      : comm_(comm), control_(comm.control()), gpu_(gpu), parcels_(comm, gpu, [this] { wake(); }) {
    steward_ = start_thread("tutti-steward", control_.settings.cpus, [this] { serve(); });
    try {
      keeper_ = start_thread("tutti-keeper", control_.settings.cpus, [this] { keep(); });
    } catch (const std::exception&) {
      stop();
      throw;
    }
  }

  [[nodiscard]] int ordinal() const { return gpu_.identity().ordinal; }

  void submit(Work& work, cuda::Stream stream, bool has_handle) {
    const cuda::StreamInfo facts = gpu_.inspect(stream);
    std::unique_lock order(order_, std::defer_lock);
    if (!work.operations().empty()) {
      order.lock();
      if (calls_ == nullptr) connect();
      calls_.load()->admit(facts, work.operations().size());
    }
    comm_.post(work);
    const Busy busy(*this, !work.transfers().empty() || has_data_to_pass());

    // Each part must be enqueued in order to end, so a failure is thrown only afterwards.
    bool failed = false;
    const auto attempt = [&](const auto& enqueue) {
      try {
        enqueue();
      } catch (const std::exception&) {
        failed = true;
      }
    };
    const auto enqueue_transfers = [&](Transfer::Kind kind) {
      for (const Transfer& transfer : work.transfers()) {
        if (transfer.kind != kind) continue;
        attempt([&] { parcels_.enqueue(work, transfer, stream, has_handle); });
      }
    };
    enqueue_transfers(Transfer::Kind::send);
    for (size_t index = 0; index < work.operations().size(); ++index) {
      attempt([&] { calls_.load()->enqueue(work, index, stream, facts); });
    }
    enqueue_transfers(Transfer::Kind::receive);
    if (!failed) return;
    gpu_.synchronize(stream);
    comm_.check();
  }

  void wait(const Work& work, double deadline) override {
    wait_until([&] { return work.is_done(); }, deadline);
  }

  // A callback may ask on the steward's own thread.
  void settle() override {
    const Calls* calls = calls_;
    if (calls == nullptr || std::this_thread::get_id() == steward_.get_id()) return;
    while (calls->has_given_up() && !control_.failure.is_set())
      control_.endpoint.await_failure(max_sleep_seconds);
  }

  void close() override {
    wait_until([&] { return is_empty(); }, forever);
    stop();
    const std::unique_lock lock(calls_in_use_);
    delete calls_.exchange(nullptr);
    parcels_.free_buffers();
  }

 private:
  // Keeps the steward awake while work is being put on a stream.
  class Busy {
   public:
    Busy(Engine& engine, bool urgent) : engine_(engine) {
      ++engine_.submitting_;
      if (urgent || engine_.parked_) engine_.wake();
    }
    Busy(const Busy&) = delete;
    ~Busy() { --engine_.submitting_; }

   private:
    Engine& engine_;
  };

  // The other ranks are in this call too, so a failure here cannot be a mere refusal.
  void connect() {
    try {
      calls_ = new Calls(comm_, gpu_, [this] { wake(); });
    } catch (const std::exception&) {
      control_.failure.set_local(current_failure());
      comm_.check();
    }
    const std::lock_guard lock(mutex_);
    keeper_roused_.notify_one();
  }

  // A part is counted by its queue before `submitting_` falls, so that is read first.
  [[nodiscard]] bool is_empty() const {
    if (submitting_ > 0) return false;
    const Calls* calls = calls_;
    return parcels_.is_empty() && (calls == nullptr || calls->is_empty());
  }

  [[nodiscard]] bool has_data_to_pass() const {
    const Calls* calls = calls_;
    return !parcels_.is_empty() || (calls != nullptr && calls->needs_steward());
  }

  void wait_until(const std::function<bool()>& done, double deadline) {
    const double began = now();
    for (Deadline interrupt(forever, control_.settings.interrupt);;) {
      if (const std::shared_lock lock(calls_in_use_); calls_ != nullptr) calls_.load()->retire();
      if (done()) return;
      const double time = now();
      if (time - began < control_.settings.spin.value_or(spin_seconds) || time >= deadline) {
        sched_yield();
      } else {
        std::this_thread::sleep_for(
            as_duration(std::min({(time - began) / 16, longest_pause, deadline - time})));
      }
      if (time >= deadline) return;
      if (!control_.failure.is_set() && interrupt.interrupted()) {
        control_.failure.set_local({TUTTI_ABORTED, "its interrupt callback ended a wait"});
      }
    }
  }

  void wake() {
    const std::lock_guard lock(mutex_);
    roused_ = true;
    steward_roused_.notify_one();
  }

  void serve() {
    double pause = shortest_pause;
    for (int idle_pauses = 0;;) {
      const bool moved = advance();
      const bool idle = is_empty();
      const bool has_data = !idle && has_data_to_pass();
      idle_pauses = idle ? idle_pauses + 1 : 0;
      pause = moved && has_data
                  ? shortest_pause
                  : std::min(2 * pause, has_data ? longest_pause_with_data : longest_pause);
      std::unique_lock lock(mutex_);
      // A submitter counts itself and then reads `parked_`, and this does the reverse.
      parked_ = idle_pauses > pauses_before_parking;
      const double sleep = parked_ && is_empty() ? forever : pause;
      steward_roused_.wait_for(lock, as_duration(sleep), [&] { return roused_ || stopping_; });
      if (stopping_) return;
      if (std::exchange(roused_, false)) pause = shortest_pause / 2;
      parked_ = false;
    }
  }

  bool advance() {
    try {
      Calls* calls = calls_;
      const bool moved = calls != nullptr && calls->advance();
      return parcels_.advance() || moved;
    } catch (const std::exception&) {
      control_.failure.set_local(current_failure());
      return true;
    }
  }

  void keep() {
    for (double checked_at = now();;) {
      std::unique_lock lock(mutex_);
      keeper_roused_.wait_for(lock, as_duration(max_sleep_seconds),
                              [&] { return stopping_ || calls_ != nullptr; });
      if (stopping_) return;
      lock.unlock();
      Calls* calls = calls_;
      if (calls != nullptr) calls->keep();
      if (now() - checked_at < max_sleep_seconds || is_empty()) continue;
      checked_at = now();
      try {
        gpu_.check();
      } catch (const Failure& failure) {
        control_.failure.set_local(failure);
        parcels_.abandon();
        if (calls != nullptr) calls->abandon();
      }
    }
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      steward_roused_.notify_one();
      keeper_roused_.notify_one();
    }
    if (calls_ != nullptr) calls_.load()->wake_keeper();
    steward_.join();
    if (keeper_.joinable()) keeper_.join();
  }

  Communicator& comm_;
  ControlPlane& control_;
  cuda::Gpu& gpu_;
  Parcels parcels_;
  std::atomic<Calls*> calls_ = nullptr;  // Owned, from the first collective until `close`.
  std::shared_mutex calls_in_use_;       // By one who is on the way out of a wait for a handle.
  // Gives collectives one order in the history and on the device. A post may run callbacks, which
  // may post.
  std::recursive_mutex order_;
  std::atomic<int> submitting_ = 0;

  std::mutex mutex_;
  std::condition_variable steward_roused_;
  std::condition_variable keeper_roused_;
  bool roused_ = false;
  bool stopping_ = false;
  std::atomic<bool> parked_ = false;
  std::thread steward_;
  std::thread keeper_;
};

}  // namespace

void submit(Work& work, void* stream, bool has_handle) {
  Communicator& comm = work.communicator();
  comm.refuse_if_failed();
  // A stream would go on with a result before the ranks had agreed to keep it.
  if (comm.control().membership != nullptr) {
    throw Failure(TUTTI_UNSUPPORTED,
                  "CUDA memory does not work with survive=1; use a communicator without it, and "
                  "shrink that after a loss");
  }
  cuda::Driver& driver = load_cuda();
  const std::optional<int> owner = owner_of(work);
  auto& engine = static_cast<Engine&>(comm.gpu_engine([&] {
    cuda::Gpu& gpu = driver.gpu(owner ? *owner : driver.device_of(stream));
    gpu.inspect(stream);
    return std::make_unique<Engine>(comm, gpu);
  }));
  if (owner && *owner != engine.ordinal()) {
    refuse("buffers lie on CUDA device {}, but this communicator has used device {} before", *owner,
           engine.ordinal());
  }
  engine.submit(work, stream, has_handle);
}

void check_buffer(const void* start) { owner_of(address_of(start)); }

}  // namespace tutti::device
