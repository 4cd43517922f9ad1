#include "lib/engine/commit_loop.hpp"

#include <fmt/core.h>

#include "lib/os/heap.hpp"
#include "lib/os/invariant.hpp"
#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

using enum Collective;

// Links that fail this often in one call, between ranks that all answer, are not going to work.
constexpr int max_vain_epochs = 8;

Mask mask_of(const View& view, int size) {
  std::vector<int32_t> mask(size);
  for (const MemberId& id : view.members) mask[id.rank] = 1;
  return std::make_shared<const std::vector<int32_t>>(std::move(mask));
}

}  // namespace

void CommitLoop::FreeKept::operator()(std::byte* memory) const { per_process<Heap>().free(memory); }

CommitLoop::CommitLoop(Member& member, Links& links, PlanCache& plan_cache, Executor& executor)
    : member_(member),
      membership_(*member.membership()),
      links_(links),
      plan_cache_(plan_cache),
      executor_(executor) {
  enter(membership_.resume(0));
  active_ = mask_;
  if (const Membership::SharedView arrival = membership_.admission()) {
    member_.history().resume(arrival->start.committed, arrival->start.chain, admission_call,
                             admission_label);
    active_ = mask_of(*arrival, member_.roster().size());
  }
}

void CommitLoop::enter(Membership::SharedView view) {
  view_ = std::move(view);
  mask_ = mask_of(*view_, member_.roster().size());
  lost_.clear();
  for (int rank = 0; rank < std::ssize(*mask_); ++rank) {
    if (is_lost(rank)) lost_.push_back(rank);
  }
  links_.enter(view_->epoch);
  plan_cache_.regroup(member_.cluster_of(view_->ranks()), view_->ranks());
}

Mask CommitLoop::active() const {
  const std::lock_guard lock(mutex_);
  return active_;
}

void CommitLoop::start(const Operation& operation, uint64_t signature) {
  operation_ = operation;
  signature_ = signature;
  phase_ = Phase::starting;
  vain_epochs_ = 0;
  failure_.reset();
  // In place, the other collectives write to a rank's own block only what is there already.
  const Collective kind = operation.call.collective;
  if (operation.in_place && (reduces(kind) || kind == alltoall)) keep_input();
}

void CommitLoop::keep_input() {
  const Call& call = operation_.call;
  const size_t each = types[call.dtype].size;
  const Block whole{operation_.in,
                    call.count * (shares_one_buffer(call.collective) ? 1 : mask_->size())};
  const std::span<const Block> given = call.uneven ? operation_.ins : std::span(&whole, 1);
  size_t bytes = 0;
  for (const Block& block : given) bytes += block.count * each;
  if (bytes > kept_bytes_) {
    kept_.reset();
    kept_bytes_ = 0;
    kept_.reset(static_cast<std::byte*>(per_process<Heap>().allocate(bytes)));
    kept_bytes_ = bytes;
  }
  std::byte* next = kept_.get();
  kept_blocks_.clear();
  for (const Block& block : given) {
    if (call.uneven) kept_blocks_.push_back({next, block.count});
    next = std::copy_n(block.data, block.count * each, next);
  }
  if (!call.uneven) operation_.in = kept_.get();
  operation_.ins = kept_blocks_;
  operation_.in_place = false;
}

bool CommitLoop::advance(Backoff* backoff) {
  const uint64_t call = member_.history().calls();
  for (moved_ = false;; moved_ = true) {
    if (membership_.interrupted()) [[unlikely]] {
      if (const std::optional<bool> done = recover()) return *done;
      continue;
    }
    if (phase_ == Phase::starting) attempt();
    if (!executor_.advance(backoff)) {
      moved_ |= executor_.moved();
      return false;
    }
    if (phase_ == Phase::committing) {
      if (!membership_.commit(call)) continue;
      conclude(mask_);
      return true;
    }
    if (operation_.call == admission_call && *operation_.out != std::byte{0}) {
      membership_.commit_and_admit(view_->epoch, {call, true, member_.history().chain(),
                                                  member_.splits(), member_.shrinks()});
    } else {
      start_barrier();
    }
  }
}

// A call that has no data to move is still committed, which keeps all ranks within one call.
void CommitLoop::attempt() {
  const Call& call = operation_.call;
  if (is_rooted(call.collective) && is_lost(call.root)) {
    failure_.emplace(TUTTI_PEER_LOST, fmt::format("{} is lost, and is the root of {}",
                                                  member_.roster().describe(call.root),
                                                  member_.history().past().last_call()));
  }
  if (failure_ || call.collective == barrier) return start_barrier();
  if (call == admission_call) *operation_.in = std::byte(membership_.has_candidates());
  if (!lost_.empty()) clear_lost_blocks();
  executor_.start(operation_, plan_cache_.find(call), signature_);
  phase_ = Phase::moving;
}

void CommitLoop::clear_lost_blocks() const {
  const Call& call = operation_.call;
  const bool gathers = call.collective == gather && call.root == member_.roster().rank;
  if (!gathers && call.collective != allgather && call.collective != alltoall) return;
  const size_t each = types[call.dtype].size;
  for (const int rank : lost_) {
    const Block block = call.uneven ? operation_.outs[rank]
                                    : Block{operation_.out + rank * call.count * each, call.count};
    std::fill_n(block.data, block.count * each, std::byte{0});
  }
}

void CommitLoop::start_barrier() {
  executor_.start(barrier_, plan_cache_.barrier(), ~signature_);
  phase_ = Phase::committing;
}

// Returns whether the call is done, or nothing if it is to be repeated now.
std::optional<bool> CommitLoop::recover() {
  // No peer reads the caller's buffers after this, and nothing of this epoch arrives.
  links_.close();
  moved_ |= std::exchange(phase_, Phase::recovering) != Phase::recovering;
  Membership::SharedView next = membership_.resume(view_->epoch + 1);
  if (!next) return false;

  const uint64_t call = member_.history().calls();
  invariant(next->start.committed + 1 >= call && next->start.committed <= call,
            "the members of an epoch are within one call of each other");
  const bool done = next->start.committed == call;
  if (done) {
    const Membership::SharedView admission = membership_.admission();
    const bool admitted = admission && admission->start.committed == call;
    // A rank may be admitting others before its own share of that call's data has come.
    if (operation_.call == admission_call) *operation_.out = std::byte(admitted);
    conclude(admitted ? mask_of(*admission, member_.roster().size()) : mask_);
  } else if (next->members == view_->members && ++vain_epochs_ == max_vain_epochs) {
    throw Failure(TUTTI_PEER_LOST,
                  fmt::format("all ranks answer, but their links have failed {} times in {}",
                              vain_epochs_, member_.history().past().last_call()));
  }
  enter(std::move(next));
  phase_ = Phase::starting;
  return done ? std::optional(true) : std::nullopt;
}

void CommitLoop::conclude(const Mask& mask) {
  if (active_ == mask) return;
  const std::lock_guard lock(mutex_);
  active_ = mask;
}

}  // namespace tutti
