#include "lib/communicator/communicator.hpp"

#include "lib/bootstrap/bootstrap.hpp"
#include "lib/communicator/delivery.hpp"
#include "lib/control/cores.hpp"
#include "lib/engine/commit_loop.hpp"
#include "lib/host/autotuner.hpp"

namespace tutti {
namespace {

// Helpers run where the rank could at init, even if its thread is bound to one CPU later.
Helpers helpers_for(const Context& context) {
  const Roster& roster = context.roster();
  const Settings& settings = context.settings;
  const int threads = settings.threads > 0
                          ? settings.threads
                          : threads_of(*roster.cards)[roster.card_of_rank[context.rank]];
  std::vector<int> cpus =
      settings.cpus.empty() ? cpus_of(roster.card(context.rank)) : settings.cpus;
  const int most = settings.threads > 0 ? max_channels : static_cast<int>(cpus.size());
  return {std::min(threads - 1, most), std::move(cpus)};
}

}  // namespace

Communicator* Communicator::create(std::shared_ptr<Service> service,
                                   std::shared_ptr<ControlPlane> control) {
  const auto made = std::make_shared<Communicator>(std::move(service), std::move(control));
  made->self_ = made;
  return made.get();
}

Communicator* Communicator::join(const Config* config) {
  const Settings settings = Settings::resolve(config);
  const std::shared_ptr<Service> service = shared_in_process<Service>(settings.cpus);
  return create(service, join_job(settings, *service));
}

Communicator::Communicator(std::shared_ptr<Service> service, std::shared_ptr<ControlPlane> control)
    : rank_(control->rank),
      size_(control->size),
      timeout_(control->settings.timeout),
      service_(std::move(service)),
      control_(std::move(control)),
      helpers_(helpers_for(*control_)),
      collectives_(*control_, std::bind_front(&Communicator::make_executor, this)),
      p2p_(*control_),
      pool_(&control_->failure) {}

std::unique_ptr<Executor> Communicator::make_executor(PeerLinks& links,
                                                      const std::vector<int>& ranks) {
  const Participants participants{control_->cluster_of(ranks), ranks, rank_, size_};
  return std::make_unique<Autotuner>(links, participants, control_->settings, helpers_,
                                     Autotuner::Options());
}

void Communicator::destroy() {
  if (is_inherited()) return;
  refuse_in_callback();
  const auto lanes = [&] {
    std::vector<Lane*> all{&collectives_, &p2p_};
    if (gpu_ != nullptr) all.insert(all.begin(), gpu_);
    return all;
  };
  for (const Lane* lane : lanes()) lane->refuse_if_reentered();
  if (gpu_ != nullptr) {
    gpu_engine_->await_collectives();
    gpu_engine_->await_replayed_transfers();
  }
  // A callback in one lane may post to another.
  do {
    for (Lane* lane : lanes()) lane->drain();
  } while (!std::ranges::all_of(lanes(), &Lane::is_empty));
  const std::shared_ptr<Communicator> self = self_;
  for (Lane* lane : lanes()) lane->stop();
  helpers_.stop();
  self_.reset();
  pool_.close();

  std::optional<Failure> failure;
  try {
    if (control_->membership) control_->membership->publish_committed();
    control_->endpoint.begin_leaving();
    failure = await_delivery(*control_, lanes());
    // A peer that was just waited for in vain, or an interrupt, would only be waited for again.
    if (!control_->failure.is_set() && !failure) control_->endpoint.say_goodbye();
  } catch (const std::exception&) {
    control_->failure.set_local(current_failure());
  }
  if (failure) log(control_->settings.verbosity, TUTTI_LOG_ERROR, failure->what());
  if (control_->failure.is_set()) {
    const Failure cause = control_->failure.cause();
    if (!failure_reported_) failure = cause;
  }
  if (!failure) failure = pool_.unseen_failure();
  control_->close();
  for (Lane* lane : lanes()) lane->close();
  if (gpu_engine_) gpu_engine_->release();
  if (failure) throw Failure(*failure);
}

void Communicator::refuse_if_inherited() const {
  if (is_inherited()) refuse("comm was made before a fork, and belongs to the parent process");
}

Failure Communicator::report_failure() {
  failure_reported_ = true;
  return control_->failure.cause();
}

void Communicator::check() {
  refuse_if_inherited();

  if (control_->failure.is_set()) throw report_failure();
}

void Communicator::refuse_if_failed() {
  refuse_if_inherited();
  if (control_->failure.is_set()) throw failed_earlier(report_failure());
}

void Communicator::abort(std::string_view reason) {
  refuse_if_inherited();
  control_->failure.set(
      {TUTTI_ABORTED,
       fmt::format("{} aborted: {}", control_->roster().describe(rank_), printable(reason)),
       rank_});
  report_failure();
}

void Communicator::write_active(const Work* work, int32_t* mask) const {
  Mask active = work != nullptr ? work->active() : nullptr;
  if (const GpuEngine* gpu = gpu_; !active && gpu != nullptr) active = gpu->active();
  if (!active) active = collectives_.active();
  for (int rank = 0; rank < size_; ++rank) mask[rank] = active ? (*active)[rank] : 1;
}

std::vector<int> Communicator::admit_replacements() {
  const Membership* membership = control_->membership.get();
  const bool has_just_come =
      control_->endpoint.sender().incarnation != 0 && !has_admitted_.exchange(true) &&
      control_->history.snapshot().calls == membership->admission()->start.committed;
  if (!has_just_come) {
    // A replacement takes part in all later calls on CUDA memory, and counts them from 0.
    if (membership != nullptr && gpu_ != nullptr) gpu_engine_->await_collectives();
    control_->update_gpu_calls([](GpuCalls& calls) { calls.count = 0; });
    std::byte mine{};
    std::byte any{};
    run({.call = admission_call,
         .in = &mine,
         .out = &any,
         .timeout = timeout_,
         .label = admission_label});
    if (any == std::byte{0}) return {};
    if (gpu_calls_ != unknown_gpu_calls) gpu_calls_ = 0;
  }
  std::vector<int> ranks;
  const Membership::SharedView admission = membership->admission();
  for (const Replacement& replacement : admission->replacements)
    ranks.push_back(replacement.id.rank);
  return ranks;
}

void Communicator::run_as_work(const Operation& operation) {
  WorkHandle work = new_work();
  work->add(operation);
  run(std::move(work));
}

void Communicator::run(WorkHandle work) {
  refuse_in_callback();
  if (!work->operations().empty()) collectives_.refuse_if_reentered();
  if (!work->transfers().empty()) p2p_.refuse_if_reentered();
  refuse_if_failed();
  // A caller can drive only one lane at a time.
  if (!work->operations().empty() && !work->transfers().empty()) {
    post(*work);
  } else {
    work->start();
    enqueue(*work);
  }
  wait(*work, forever);
}

std::atomic<uint32_t>& Communicator::shrinks_to(uint64_t digest) {
  const std::lock_guard lock(mutex_);
  return shrinks_to_[digest];
}

GpuEngine& Communicator::gpu_engine(const std::function<std::unique_ptr<GpuEngine>()>& make) {
  const std::lock_guard lock(mutex_);
  if (!gpu_engine_) gpu_engine_ = make();
  gpu_ = gpu_engine_.get();
  return *gpu_engine_;
}

// The history has all the host's calls so far only while their lane is idle.
void Communicator::count_gpu_calls(size_t count, bool are_captured) {
  const auto update = [&](GpuCalls& calls) {
    const bool is_known = !are_captured && gpu_calls() != unknown_gpu_calls;
    gpu_calls_.store(is_known ? gpu_calls() + count : unknown_gpu_calls, std::memory_order_relaxed);
    if (is_known && !collectives_.is_idle()) return;
    calls.count = is_known ? gpu_calls() : 0;
    calls.host_calls = (control_->history.progress() + 1) / 2;
  };
  control_->update_gpu_calls(std::cref(update));
}

WorkHandle Communicator::new_work() {
  refuse_if_inherited();
  return pool_.take(self_);
}

void Communicator::for_lanes_of(const Work& work, const auto& visit) {
  if (!work.is_done(Traffic::collective)) visit(collectives_);
  if (!work.is_done(Traffic::point_to_point)) visit(p2p_);
  if (!work.is_done(Traffic::gpu)) visit(*gpu_engine_);
}

void Communicator::enqueue(Work& work) {
  if (!work.operations().empty()) collectives_.post(work, 1);
  if (!work.is_done(Traffic::point_to_point)) p2p_.post(work, work.transfers().size());
}

void Communicator::post(Work& work) {
  refuse_if_failed();
  if (!work.operations().empty()) collectives_.start_progress_thread();
  if (!work.transfers().empty()) p2p_.start_progress_thread();
  work.start();
  if (collectives_.try_begin(work)) return;
  enqueue(work);
  for_lanes_of(work, [&](Lane& lane) { lane.start_in_background(work); });
}

bool Communicator::finish_if_done(Work& work) {
  if (!work.is_done()) return false;
  if (!work.failure()) return true;
  // A work that failed alone says nothing of a later failure of the communicator.
  if (!work.failed_alone()) failure_reported_ = true;
  work.mark_seen();
  throw Failure(*work.failure());
}

bool Communicator::test(Work& work) {
  if (!work.is_done()) refuse_if_inherited();
  // The thread that drives may need this very CPU.
  for_lanes_of(work, [](Lane& lane) {
    if (!lane.poll()) sched_yield();
  });

  return finish_if_done(work);
}

bool Communicator::wait(Work& work, double deadline) {
  if (work.is_done()) return finish_if_done(work);
  refuse_if_inherited();
  if (deadline == forever || deadline > now()) {
    refuse_in_callback();
    for_lanes_of(work, [](Lane& lane) { lane.refuse_if_reentered(); });
  }
  work.set_waiter(deadline == forever ? Work::Waiter::unlimited : Work::Waiter::limited);
  for_lanes_of(work, [&](Lane& lane) { lane.wait(work, deadline); });

  work.set_waiter(Work::Waiter::none);
  return finish_if_done(work);
}

// A caller that asks for a callback is unlikely to come and drive the lane.
void Communicator::on_done(Work& work, tutti_callback callback, void* context) {
  refuse_if_inherited();
  for_lanes_of(work, [](Lane& lane) { lane.wake_progress_thread(); });
  work.on_done(callback, context);
}

}  // namespace tutti
