#include "lib/gpu/gpu_lane.hpp"

namespace tutti::device {

GpuLane::Parts::Parts(GpuLane& lane, Communicator& comm, cuda::Gpu& gpu)
    : memory(
          RankMemory::make(comm.control(), gpu, comm.control().endpoint.sender().incarnation != 0)),
      mapper(*memory, comm.control().settings,
             {.on_mapped = [&lane] { lane.alarm_->ring(); },
              .has_kernels = [&lane] { return !lane.is_empty() || lane.is_in_call_; },
              .on_error =
                  [this, &lane](const Failure& failure) {
                    lane.control_.failure.set_local(failure);
                    calls.abandon(0);
                    transfers.abandon_all();
                  }}),
      calls(comm.control(), lane.links_, *memory, mapper, std::bind_front(&GpuLane::finish, &lane)),
      transfers(comm, *memory, mapper,
                {.wake = [&lane] { lane.wake(); },
                 .add_part = [&lane] { lane.add_part(); },
                 .finish = std::bind_front(&GpuLane::finish, &lane)}),
      launcher(comm, memory, lane.alarm_, calls, transfers,
               {.add_part = [&lane] { lane.add_part(); },
                .wake = [&lane] { lane.wake(); },
                .add_graph = std::bind_front(&GpuLane::add_graph, &lane)}) {}

GpuLane::GpuLane(Communicator& comm, cuda::Gpu& gpu)
    : GpuEngine(comm.control(), Traffic::gpu),
      comm_(comm),
      gpu_(gpu),
      alarm_(std::make_shared<Alarm>(control_.doorbell(Traffic::gpu))),
      awake_seconds_(
          control_.roster().oversubscription() > 1 ? 0 : control_.settings.spin.value_or(200e-6)),
      parts_(std::make_unique<Parts>(*this, comm, gpu)) {}

void GpuLane::wake() {
  alarm_->rung_at = now();
  wake_progress_thread();
}

void GpuLane::finish(Work* work, const Failure* failure) {
  work != nullptr ? finish_part(*work, failure) : remove_part();
}

// A rank that is alone in its process waits for set-up. Its peers' pools are then mapped with no
// kernel in the driver's way, and no launch has to be served. A sibling may be the very next thing
// that this thread drives.
void GpuLane::set_up(double timeout) {
  std::call_once(has_begun_set_up_, [&] {
    add_part();
    parts_->calls.begin_set_up(timeout);
    wake();
  });
  if (parts_->memory->has_siblings() || CallbackScope::is_active() || parts_->calls.programs())
    return;
  refuse_if_reentered();
  wait_until([&] { return control_.failure.is_set() || parts_->calls.programs(); }, forever);
  comm_.check();
}

void GpuLane::submit(Work& work, cuda::Stream stream, bool has_handle) {
  const cuda::StreamInfo info = gpu_.inspect(stream);
  start_progress_thread();
  if (!work.operations().empty()) {
    parts_->memory->claim_stream(info, work.operations().size());
    comm_.count_gpu_calls(work.operations().size(), info.capture != 0);
    set_up(work.operations().front().timeout);
  }
  parts_->launcher.launch(work, stream, info, has_handle);
  alarm_->rung_at.store(now(), std::memory_order_relaxed);
  start_soon();
}

// While a graph lives, a replay may begin at any time, and may have to be watched.
void GpuLane::add_graph(std::shared_ptr<Graph> graph) {
  const std::lock_guard lock(mutex_);
  graphs_.push_back(std::move(graph));
  request_progress();
}

void GpuLane::forget_destroyed_graphs() {
  const std::lock_guard lock(mutex_);
  if (std::erase_if(graphs_, [](const auto& graph) { return graph->is_destroyed.load(); }) == 0)
    return;
  parts_->calls.forget_destroyed_graphs();
  if (graphs_.empty()) clear_progress_request();
}

bool GpuLane::advance(Backoff* /*backoff*/) {
  Parts& parts = *parts_;
  bool moved = parts.calls.advance();
  const bool has_transferred = parts.transfers.advance(nullptr);
  moved |= has_transferred;
  is_in_call_.store(parts.calls.is_in_call(), std::memory_order_relaxed);
  if (is_empty() && !is_in_call_) parts.transfers.request_mappings();
  const double time = now();
  // Replays that need no proxy should not keep a CPU busy.
  moved &= has_transferred || !is_empty() || parts.calls.needs_proxy();
  if (moved) moved_at_ = time;
  if (!moved && time - swept_at_ >= max_sleep_seconds) {
    swept_at_ = time;
    forget_destroyed_graphs();
  }
  return moved;
}

bool GpuLane::discard(const Failure& cause) {
  bool moved = parts_->calls.discard(cause);
  moved |= parts_->transfers.advance(&cause);
  is_in_call_ = false;
  if (moved) moved_at_ = now();
  return moved || is_empty();
}

// A sleep adds at most a sixteenth to the wait that it is part of.
double GpuLane::longest_sleep() const {
  constexpr double with_data = 100e-6;
  constexpr double with_work = 1e-3;
  const double idle = now() - std::max(moved_at_, alarm_->rung_at.load());
  const bool has_work = !is_empty() || is_in_call_;
  const bool is_needed = parts_->calls.needs_proxy() || !parts_->transfers.is_empty();
  if (is_needed && idle < awake_seconds_) return 0;
  if (has_work && is_needed)
    return std::min(idle / 16, std::clamp(idle / 1000, with_data, with_work));
  return std::min(idle / 16, is_empty() ? max_sleep_seconds / 2 : with_work);
}

// The lane may have nothing to drive but replays, which leave no trace here when they end.
void GpuLane::await_streams(const std::function<bool()>& have_passed) {
  constexpr double pause_seconds = 200e-6;
  for (Deadline deadline(forever); !have_passed();) {
    poll_for({}, std::max(pause_seconds, deadline.pause_seconds() / 4));
    check_interrupt();
  }
}

void GpuLane::await_collectives() {
  await_streams([&] { return parts_->memory->last_collective->has_passed(); });
}

void GpuLane::await_replayed_transfers() {
  await_streams([&] { return parts_->launcher.have_replayed_transfers_passed(); });
}

void GpuLane::await_sends_before(const Transfer& send) {
  const auto may_go = [&] {
    return control_.failure.is_set() || !parts_->transfers.has_unposted_send(send.peer, send.tag);
  };
  if (may_go()) return;
  refuse_in_callback();
  refuse_if_reentered();
  wait_until(may_go, now() + send.timeout);
  if (may_go()) return;
  throw Failure(TUTTI_TIMEOUT,
                fmt::format("{} timed out after {:g} s: an earlier send with that tag is on a CUDA "
                            "stream that has not reached it",
                            describe(send), send.timeout));
}

Mask GpuLane::active() const {
  const std::lock_guard lock(mutex_);
  return parts_ ? parts_->calls.active() : nullptr;
}

void GpuLane::release() {
  word(parts_->memory->control->stop) = 1;
  word(parts_->memory->control->go) = 1;
  parts_->mapper.stop();
  {
    const std::lock_guard lock(mutex_);
    parts_.reset();
    graphs_.clear();
  }
  RankMemory::free_unused();
}

}  // namespace tutti::device
