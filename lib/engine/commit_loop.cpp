#include "lib/engine/commit_loop.hpp"

#include "lib/engine/signature.hpp"
#include "lib/os/heap.hpp"
#include "lib/os/invariant.hpp"
#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

using enum Collective;

// Links that fail this often in one call, between ranks that all answer, are not going to work.
constexpr int max_epochs_without_loss = 8;

Mask mask_of(const View& view, int size) {
  std::vector<int32_t> mask(size);
  for (const MemberId& id : view.members) mask[id.rank] = 1;
  return std::make_shared<const std::vector<int32_t>>(std::move(mask));
}

}  // namespace

void CommitLoop::FreeKept::operator()(std::byte* memory) const { per_process<Heap>().free(memory); }

CommitLoop::CommitLoop(ControlPlane& control, Traffic traffic, Links& links,
                       ExecutorFactory make_inner)
    : context_(control),
      traffic_(traffic),
      history_(control.history_of(traffic)),
      membership_(*control.membership),
      links_(links),
      make_inner_(std::move(make_inner)) {
  enter(membership_.resume(traffic_, 0));
  active_ = mask_;
  // A replacement begins just after the call that admitted it.
  if (const Membership::SharedView admission = membership_.admission();
      admission && traffic_ == Traffic::collective) {
    history_.resume(admission->start.committed, admission->start.chain, admission_call,
                    admission_label);
    active_ = mask_of(*admission, context_.size);
  }
}

void CommitLoop::enter(Membership::SharedView view) {
  view_ = std::move(view);
  mask_ = mask_of(*view_, context_.size);
  links_.enter(view_->epoch);
  inner_ = make_inner_(links_, view_->ranks());
}

// A lifeline also shows the death of a peer to which there is no link yet.
std::optional<LinkId> CommitLoop::find_lost_link() {
  if (const std::optional<LinkId> lost = inner_->find_lost_link()) return lost;
  const LinkId link = inner_->awaited_link();
  const bool is_dead =
      link.peer >= 0 && links_[link] == nullptr && membership_.death_of(link.peer).has_value();
  return is_dead ? std::optional(link) : std::nullopt;
}

bool CommitLoop::survive_loss(int peer, bool is_silent) {
  membership_.request_view_change(view_->epoch, is_silent ? std::optional(peer) : std::nullopt,
                                  traffic_);
  return true;
}

Mask CommitLoop::active() const {
  const std::lock_guard lock(mutex_);
  return active_;
}

void CommitLoop::start(const Operation& operation, uint64_t signature) {
  operation_ = operation;
  signature_ = signature;
  phase_ = Phase::starting;
  epochs_without_loss_ = 0;
  failure_.reset();

  if (overwrites_input(operation)) keep_input();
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
  const uint64_t call = history_.calls();
  for (moved_ = false;; moved_ = true) {
    if (membership_.is_frozen(traffic_)) [[unlikely]] {
      if (const std::optional<bool> done = recover()) return *done;
      continue;
    }
    if (phase_ == Phase::starting) attempt();
    if (!inner_->advance(backoff)) {
      moved_ |= inner_->moved();
      return false;
    }
    if (phase_ == Phase::committing) {
      if (!membership_.commit(traffic_, call)) continue;
      set_active(mask_);
      return true;
    }
    if (operation_.call == admission_call && *operation_.out != std::byte{0}) {
      membership_.commit_and_admit(
          view_->epoch, {call, true, history_.chain(), context_.splits, context_.shrinks});
    } else {
      start_barrier();
    }
  }
}

// A call that has no data to move is still committed, which keeps all ranks within one call.
void CommitLoop::attempt() {
  const Call& call = operation_.call;
  if (is_rooted(call.collective) && (*mask_)[call.root] == 0) {
    failure_.emplace(
        TUTTI_PEER_LOST,
        fmt::format("{} is lost, and is the root of {}", context_.roster().describe(call.root),
                    history_.snapshot().last_call()),
        call.root);
  }
  if (failure_ || call.collective == barrier) return start_barrier();
  if (call == admission_call) *operation_.in = std::byte(membership_.has_candidates());
  if (std::ssize(view_->members) < context_.size && traffic_ != Traffic::gpu) clear_lost_blocks();
  inner_->start(operation_, signature_);
  phase_ = Phase::moving;
}

void CommitLoop::clear_lost_blocks() const {
  const Call& call = operation_.call;
  const bool gathers = call.collective == gather && call.root == context_.rank;
  if (!gathers && call.collective != allgather && call.collective != alltoall) return;
  const size_t each = types[call.dtype].size;
  for (int rank = 0; rank < context_.size; ++rank) {
    if ((*mask_)[rank] != 0) continue;
    const Block block = call.uneven ? operation_.outs[rank]
                                    : Block{operation_.out + rank * call.count * each, call.count};
    std::fill_n(block.data, block.count * each, std::byte{0});
  }
}

void CommitLoop::start_barrier() {
  inner_->start(barrier_, salted(signature_, 0));
  phase_ = Phase::committing;
}

// Returns whether the call is done, or nothing if it is to be repeated now.
std::optional<bool> CommitLoop::recover() {
  // No peer reads the caller's buffers after this, and nothing of this epoch arrives.
  links_.close();
  moved_ |= std::exchange(phase_, Phase::recovering) != Phase::recovering;
  Membership::SharedView next = membership_.resume(traffic_, view_->epoch + 1);
  if (!next) return false;

  const uint64_t call = history_.calls();
  const uint64_t committed = next->start.committed_in(traffic_);
  invariant(committed + 1 >= call && committed <= call,
            "the members of an epoch are within one call of each other");
  const bool done = committed == call;
  if (done) {
    const Membership::SharedView admission = membership_.admission();
    const bool admitted =
        traffic_ == Traffic::collective && admission && admission->start.committed == call;
    // A rank may be admitting others before its own share of that call's data has come.
    if (operation_.call == admission_call) *operation_.out = std::byte(admitted);
    set_active(admitted ? mask_of(*admission, context_.size) : mask_);
  } else if (next->members == view_->members && ++epochs_without_loss_ == max_epochs_without_loss) {
    throw Failure(TUTTI_PEER_LOST,
                  fmt::format("all ranks answer, but their links have failed {} times in {}",
                              epochs_without_loss_, history_.snapshot().last_call()));
  }
  enter(std::move(next));
  phase_ = Phase::starting;
  return done ? std::optional(true) : std::nullopt;
}

void CommitLoop::set_active(const Mask& mask) {
  if (active_ == mask) return;
  const std::lock_guard lock(mutex_);
  active_ = mask;
}

}  // namespace tutti
