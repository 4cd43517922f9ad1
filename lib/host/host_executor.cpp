#include "lib/host/host_executor.hpp"

#include <cstring>

#include "lib/engine/signature.hpp"
#include "lib/host/lending.hpp"
#include "lib/reduce/streaming.hpp"

namespace tutti {
namespace {

using enum WaitReason::Kind;

// Signatures are random, so one that is closer than this differs only by a count.
constexpr uint64_t plausible_count = uint64_t{1} << 48;

void grow(std::vector<std::byte>& memory, size_t size) {
  if (memory.size() < size) memory.resize(size);
}

// A release may show that a message was withdrawn, so it comes before any result is sent on.
void release(std::span<const StepPeer> receives) {
  for (const StepPeer& source : receives) {
    if (!source.link->release()) [[unlikely]] {
      throw BadMessage(BadMessage::Kind::withdrawn, source.peer);
    }
  }
}

}  // namespace

void HostExecutor::start(const Operation& operation, uint64_t signature, const Method& method) {
  operation_ = &operation;
  prepared_ = &plan_cache_.find(operation.call, method.algorithm);
  single_copy_ = method.single_copy;
  call_signature_ = signature_ = signature;
  bases_[size_t(Place::input)] = reinterpret_cast<uintptr_t>(operation.in);
  bases_[size_t(Place::output)] = reinterpret_cast<uintptr_t>(operation.out);
  step_ = 0;
  wait_reason_ = {};
  is_single_tile_ = prepared_->is_single_tile && !operation.factor;
  if (!is_single_tile_ || prepared_->bound_plan->plan.scratch_slots > 0) prepare_tiles(method);
}

[[gnu::noinline]] void HostExecutor::prepare_tiles(const Method& method) {
  const Plan& plan = prepared_->bound_plan->plan;
  tiling_ = prepared_->tiling_of(*operation_);
  streams_ = prepared_->streams(*operation_, method.flips_streaming);
  first_tile_ = 0;
  end_tile_ = tiling_.tiles;
  depth_ = std::min<size_t>(plan.shape.depth, tiling_.tiles);
  iteration_ = tile_in_group_ = 0;
  has_segments_ = false;
  const size_t copies = std::min(plan.scratch_copies(), tiling_.tiles);
  grow(scratch_, tiling_.slice * prepared_->width(true) * plan.scratch_slots * copies);
  bases_[size_t(Place::scratch)] = reinterpret_cast<uintptr_t>(scratch_.data());
  if (operation_->factor) {
    grow(scaled_, plan.shape.message_blocks * tiling_.slice * prepared_->element_size);
  }
}

// Tiles look alike, so ranks that differed in the number of channels would take the wrong ones.
void HostExecutor::take_share(int channels) {
  call_signature_ = signature_ = salted(call_signature_, channels);
  first_tile_ = tiling_.tiles * channel_ / channels;
  end_tile_ = tiling_.tiles * (channel_ + 1) / channels;
}

[[gnu::flatten]] bool HostExecutor::advance(Backoff* backoff) {
  moved_ = false;
  backoff_ = backoff;
  if (!try_bind()) [[unlikely]] {
    return false;
  }
  const bool through = is_single_tile_ ? run_single_tile() : run_tiles();
  const StepPeer* busy = flush();
  return through && (busy == nullptr || stall({reading, busy->peer}));
}

[[gnu::noinline]] bool HostExecutor::bind() {
  const bool is_first_try = wait_reason_.peer < 0;
  links_.collect();
  if (!is_first_try && links_[awaited_link()] == nullptr) return false;
  const std::optional<int> missing = prepared_->bound_plan->bind(links_, channel_, is_first_try);
  return !missing || stall({link, *missing});
}

bool HostExecutor::run_single_tile() {
  const std::span<const PreparedStep> steps = prepared_->steps;
  for (size_t index = step_; index < steps.size(); step_ = ++index, moved_ = true) {
    const auto& [step, segment] = steps[index];
    if (!run_step(*step, std::span<const Segment, 1>(&segment, 1), segment.count)) return false;
  }
  return true;
}

[[gnu::noinline]] bool HostExecutor::run_tiles() {
  const std::span<BoundStep> steps = prepared_->bound_plan->steps;
  const size_t groups = (end_tile_ - first_tile_ - 1) / depth_ + 1;
  const size_t iterations = steps.empty() ? 0 : groups + prepared_->bound_plan->plan.stages - 1;
  for (; iteration_ < iterations; move_cursor(steps[step_])) {
    BoundStep& step = steps[step_];
    const size_t group = iteration_ - step.stage;  // A negative one wraps, and is skipped too.
    const size_t tile = first_tile_ + group * depth_ + tile_in_group_;
    if (group >= groups || tile >= end_tile_) continue;
    if (!has_segments_)
      count_ = prepared_->find_segments(*operation_, tiling_, step, tile, segments_);
    has_segments_ = true;
    // The first tile travels even if it is empty, since it carries the signature.
    if (count_ == 0 && tile > 0) continue;
    // Only its two ends can check the count of a pairwise block, so its messages carry that too.
    if (operation_->call.pairwise()) {
      const auto& side = step.from == Place::peer ? operation_->outs : operation_->ins;
      signature_ = call_signature_ + side[step.blocks.front()].count;
    }
    if (!run_step(step, std::span<const Segment>(segments_), count_)) return false;
    moved_ = true;
  }
  return true;
}

void HostExecutor::move_cursor(const BoundStep& step) {
  has_segments_ = false;
  if (step.ends_run) {
    if (++tile_in_group_ < depth_) {
      step_ = step.run_begin;
      return;
    }
    tile_in_group_ = 0;
  }
  if (++step_ < prepared_->bound_plan->steps.size()) return;
  step_ = 0;
  ++iteration_;
}

// Runs a step on one tile, or nothing at all if it would have to wait.
template <size_t Extent>
bool HostExecutor::run_step(BoundStep& step, std::span<const Segment, Extent> segments,
                            size_t count) {
  bool fetched = true;
  for (const StepPeer& source : step.receives) {
    const Message* arrived = backoff_ != nullptr && Extent == 1 ? backoff_->spin_peek(*source.link)
                                                                : source.link->peek();
    if (arrived == nullptr) return stall({message, source.peer});
    Term& term = step.terms[source.term];
    if (arrived->signature != signature_ || arrived->size != count * prepared_->width(term.partial))
        [[unlikely]] {
      check(*arrived, count * prepared_->width(term.partial), source.peer);
    }
    term.data = arrived->data;
    fetched &= term.data != nullptr;
  }
  const size_t width = prepared_->width(step.partial);
  for (const StepPeer& target : step.sends) {
    if (!target.link->has_room(count * width)) return stall({room, target.peer});
  }
  const bool keeps = step.to != Place::peer;
  const bool is_contiguous = segments.size() == 1;
  if (!fetched) {
    const bool lands = keeps && is_contiguous && step.terms.size() == 1;
    if (!fetch(step, lands ? address(segments.front(), step.to) : nullptr)) return false;
  }

  // If the result lies in one of this rank's buffers, it is sent from there.
  Place place = step.to;
  if (keeps) {
    for (const Segment& segment : segments)
      produce<Extent>(address(segment, step.to), segment, step);
    release(step.receives);
    if (step.sends.empty()) return true;
  } else if (step.receives.empty() &&
             (Extent == 1 || step.from != Place::input || !operation_->factor)) {
    place = step.from;
  }
  if (place != Place::peer && is_contiguous) {
    send(step.sends, {address(segments.front(), place), count * width}, place);
    return true;
  }

  // Otherwise it is built in a slot of the first link's.
  std::byte* const slot = step.sends.front().link->reserve(count * width);
  std::byte* next = slot;
  for (const Segment& segment : segments) {
    if (keeps) {
      std::memcpy(next, address(segment, place), segment.count * width);
    } else {
      produce<Extent>(next, segment, step);
    }
    next += segment.count * width;
  }
  if (!keeps) release(step.receives);
  send(step.sends, {slot, count * width}, Place::peer);
  return true;
}

// Copies or reduces one segment of the sources to `out`.
template <size_t Extent>
void HostExecutor::produce(std::byte* out, const Segment& segment, BoundStep& step) {
  if (segment.count == 0) return;
  const std::span<Term> terms = step.terms;
  if (step.from != Place::peer) terms[step.own_term].data = address(segment, step.from);
  if (Extent != 1 && step.from == Place::input && operation_->factor) {
    scale(scaled_.data(), address(segment, step.from), segment.count,
          static_cast<tutti_dtype>(operation_->call.dtype), *operation_->factor);
    terms[step.own_term].data = scaled_.data();
  }
  if (Extent != 1 && streams_ && step.is_last_use && out != terms.front().data) {
    if (terms.size() > 1) {
      return stream_combination(prepared_->reduction, prepared_->element_size, out, terms,
                                segment.count, prepared_->ranks);
    }
    stream_copy(out, terms.front().data, segment.count * prepared_->element_size);
  } else if (terms.size() > 1) {
    prepared_->reduction.combine(out, terms, segment.count, step.partial ? 0 : prepared_->ranks);
  } else if (out != terms.front().data) {
    std::memcpy(out, terms.front().data, segment.count * prepared_->width(step.partial));
  }
  if constexpr (Extent != 1) {
    for (Term& term : terms) term.data += segment.count * prepared_->width(term.partial);
  }
}

// For a message that differs from the expected one. It throws unless the difference is allowed.
[[gnu::noinline]] void HostExecutor::check(const Message& arrived, size_t size, int peer) const {
  if (!gpu_calls_agree(arrived.signature, signature_)) {
    const bool is_same_call = hash_distance(signature_, arrived.signature) == 0;
    throw BadMessage(is_same_call ? BadMessage::Kind::other_memory : BadMessage::Kind::other_call,
                     peer);
  }
  if (hash_distance(signature_, arrived.signature) == 0 && arrived.size == size) return;
  const uint64_t sent = hash_distance(call_signature_, arrived.signature);
  if (operation_->call.pairwise() && sent < plausible_count) {
    throw BadMessage(BadMessage::Kind::other_count, peer, sent, signature_ - call_signature_);
  }
  throw BadMessage(BadMessage::Kind::other_call, peer);
}

[[gnu::noinline]] bool HostExecutor::fetch(BoundStep& step, std::byte* target) {
  std::optional<int> incomplete;
  for (const StepPeer& source : step.receives) {
    Term& term = step.terms[source.term];
    if (term.data == nullptr) term.data = source.link->fetch(target);
    if (term.data == nullptr) incomplete = incomplete.value_or(source.peer);
  }
  return !incomplete || stall({message, *incomplete});
}

// A link may return a copy that it has staged. The next links read that, and it cannot be lent.
void HostExecutor::send(std::span<const StepPeer> sends, std::span<const std::byte> bytes,
                        Place from) {
  const Tiling& tiling = is_single_tile_ ? prepared_->tiling : tiling_;
  for (const StepPeer& target : sends) {
    const Lending lending =
        lending_of(*operation_, *prepared_, tiling, from, bytes.size(), *target.link, single_copy_);
    const std::byte* staged = target.link->send(signature_, bytes, lending);
    if (staged != bytes.data()) from = Place::peer;
    bytes = {staged, bytes.size()};
  }
}

bool HostExecutor::stall(WaitReason reason) {
  moved_ |= reason != wait_reason_;
  wait_reason_ = reason;
  return false;
}

// Returns a peer whose link is still busy, or null.
const StepPeer* HostExecutor::flush() {
  const StepPeer* busy = nullptr;
  for (const StepPeer& receiver : prepared_->bound_plan->receivers) {
    if (!receiver.link->busy()) continue;
    receiver.link->flush();
    if (receiver.link->busy()) busy = &receiver;
  }
  return busy;
}

LinkId HostExecutor::awaited_link() const {
  const LinkId named(wait_reason_.peer, channel_);
  if (wait_reason_.kind != room) return named;
  return {links_.peer_of(links_[named]->blocked_by()), channel_};
}

std::optional<LinkId> HostExecutor::find_lost_link() {
  if (wait_reason_.kind == link) return std::nullopt;
  if (links_[awaited_link()]->closed()) return awaited_link();
  if (wait_reason_.kind != message) return std::nullopt;
  const BoundStep& step =
      is_single_tile_ ? *prepared_->steps[step_].step : prepared_->bound_plan->steps[step_];
  for (const StepPeer& source : step.receives) {
    // A look at the awaited link could take in its message, and leave nothing to end the sleep.
    if (source.peer == wait_reason_.peer) continue;
    if (source.link->peek() == nullptr && source.link->closed())
      return LinkId(source.peer, channel_);
  }
  return std::nullopt;
}

}  // namespace tutti
