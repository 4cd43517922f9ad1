#include "lib/communicator/communicator.hpp"

#include "lib/bootstrap/bootstrap.hpp"
#include "lib/communicator/delivery.hpp"
#include "lib/os/log.hpp"
#include "lib/os/thread.hpp"

namespace tutti {

Communicator* Communicator::create(const std::shared_ptr<Service>& service,
                                   const std::shared_ptr<Member>& member) {
  try {
    const Cluster cluster = member->cluster_of(View::first(member->roster().size()).ranks());
    const auto made = std::make_shared<Communicator>(service, member, cluster);
    made->self_ = made;
    return made.get();
  } catch (const std::exception&) {
    service->close(*member);
    throw;
  }
}

Communicator* Communicator::join(const Config* config) {
  const Settings settings = Settings::resolve(config);
  const std::shared_ptr<Service> service = Service::get(settings.cpus);
  return create(service, join_job(settings, *service));
}

Communicator::Communicator(std::shared_ptr<Service> service, std::shared_ptr<Member> member,
                           const Cluster& cluster)
    : rank_(member->roster().rank),
      size_(member->roster().size()),
      timeout_(member->settings().timeout),
      service_(std::move(service)),
      member_(std::move(member)),
      collectives_(*member_, cluster),
      p2p_(*member_, cluster) {}

void Communicator::destroy() {
  if (is_inherited()) return;
  refuse_in_callback();
  collectives_.refuse_if_reentered();
  p2p_.refuse_if_reentered();
  if (gpu_engine_) gpu_engine_->close();
  // A callback in one lane may post to the other.
  do {
    collectives_.drain();
    p2p_.drain();
  } while (!collectives_.is_empty() || !p2p_.is_empty());
  const std::shared_ptr<Communicator> self = self_;
  collectives_.stop();
  p2p_.stop();
  self_.reset();

  std::optional<Failure> failure;
  try {
    member_->begin_leaving();
    failure = await_delivery(*member_, std::array<Lane*, 2>{&collectives_, &p2p_});
    // A peer that was just waited for in vain, or an interrupt, would only be waited for again.
    if (!member_->failed() && !failure) member_->say_goodbye();
  } catch (const std::exception&) {
    member_->fail_here(current_failure());
  }
  if (failure) log(member_->settings().verbosity, TUTTI_LOG_ERROR, failure->what());
  if (member_->failed()) {
    const Failure cause = member_->announced_failure();
    if (!failure_reported_) failure = cause;
  }
  if (!failure) failure = pool_.unseen_failure();
  member_->close();
  collectives_.close();
  p2p_.close();
  if (failure) throw Failure(*failure);
}

void Communicator::refuse_if_inherited() const {
  if (is_inherited()) refuse("comm was made before a fork, and belongs to the parent process");
}

Failure Communicator::report_failure() {
  failure_reported_ = true;
  return member_->announced_failure();
}

void Communicator::check() {
  refuse_if_inherited();
  if (has_gpu_engine_ && !member_->failed()) gpu_engine_->settle();
  if (member_->failed()) throw report_failure();
}

void Communicator::admit() {
  refuse_if_inherited();
  if (member_->failed()) throw failed_earlier(report_failure());
}

void Communicator::abort(std::string_view reason) {
  refuse_if_inherited();
  member_->fail(
      {TUTTI_ABORTED,
       fmt::format("{} aborted: {}", member_->roster().describe(rank_), printable(reason)), rank_});
  report_failure();
}

void Communicator::write_active(const Work* work, int32_t* mask) const {
  const Mask active = work != nullptr && work->active() ? work->active() : collectives_.active();
  for (int rank = 0; rank < size_; ++rank) mask[rank] = active ? (*active)[rank] : 1;
}

std::vector<int> Communicator::admit_replacements() {
  const Membership* membership = member_->membership();
  const bool has_just_come =
      member_->sender().incarnation != 0 && !has_admitted_.exchange(true) &&
      member_->history().past().calls == membership->admission()->start.committed;
  if (!has_just_come) {
    std::byte mine{};
    std::byte any{};
    run({.call = admission_call,
         .in = &mine,
         .out = &any,
         .timeout = timeout_,
         .label = admission_label});
    if (any == std::byte{0}) return {};
  }
  std::vector<int> ranks;
  const Membership::SharedView admission = membership->admission();
  for (const Replacement& replacement : admission->replacements)
    ranks.push_back(replacement.id.rank);
  return ranks;
}

void Communicator::run_in_turn(const Operation& operation) {
  WorkHandle work = new_work();
  work->add(operation);
  run(std::move(work));
}

void Communicator::run(WorkHandle work) {
  refuse_in_callback();
  if (!work->operations().empty()) collectives_.refuse_if_reentered();
  if (!work->transfers().empty()) p2p_.refuse_if_reentered();
  admit();
  // A caller can drive only one lane at a time.
  if (!work->operations().empty() && !work->transfers().empty()) {
    post(*work);
  } else {
    enqueue(*work);
  }
  wait(*work, forever);
}

GpuEngine& Communicator::gpu_engine(const std::function<std::unique_ptr<GpuEngine>()>& make) {
  const std::lock_guard lock(gpu_engine_mutex_);
  if (!gpu_engine_) gpu_engine_ = make();
  has_gpu_engine_ = true;
  return *gpu_engine_;
}

WorkHandle Communicator::new_work() {
  refuse_if_inherited();
  return pool_.take(self_);
}

void Communicator::for_lanes_of(const Work& work, const auto& visit) {
  if (!work.is_done(Traffic::collective)) visit(collectives_);
  if (!work.is_done(Traffic::point_to_point)) visit(p2p_);
}

void Communicator::enqueue(Work& work) {
  work.start();
  if (!work.operations().empty()) collectives_.post(work, 1);
  if (!work.is_done(Traffic::point_to_point)) p2p_.post(work, work.transfers().size());
}

void Communicator::post(Work& work) {
  admit();
  if (!work.operations().empty()) collectives_.start_progress_thread();
  if (!work.transfers().empty() && !work.is_on_device()) p2p_.start_progress_thread();
  enqueue(work);
  for_lanes_of(work, [&](Lane& lane) { lane.leave_running(work); });
}

bool Communicator::outcome(Work& work) {
  if (!work.is_done()) return false;
  if (!work.failure()) return true;
  // A work that failed alone says nothing of a later failure of the communicator.
  if (!work.failed_alone()) failure_reported_ = true;
  work.mark_seen();
  throw Failure(*work.failure());
}

bool Communicator::test(Work& work) {
  if (!work.is_done()) refuse_if_inherited();
  // The thread that drives may need this very core.
  for_lanes_of(work, [](Lane& lane) {
    if (!lane.poll()) sched_yield();
  });
  if (work.is_on_device() && !work.is_done()) gpu_engine_->wait(work, 0);
  return outcome(work);
}

bool Communicator::wait(Work& work, double deadline) {
  if (work.is_done()) return outcome(work);
  refuse_if_inherited();
  if (deadline == forever || deadline > now()) {
    refuse_in_callback();
    for_lanes_of(work, [](Lane& lane) { lane.refuse_if_reentered(); });
  }
  work.set_awaited(true);
  for_lanes_of(work, [&](Lane& lane) { lane.wait(work, deadline); });
  if (work.is_on_device() && !work.is_done()) gpu_engine_->wait(work, deadline);
  work.set_awaited(false);
  return outcome(work);
}

// Who asks for a callback is unlikely to come and drive.
void Communicator::on_done(Work& work, tutti_callback callback, void* context) {
  refuse_if_inherited();
  for_lanes_of(work, [](Lane& lane) { lane.hurry(); });
  work.on_done(callback, context);
}

}  // namespace tutti
