#include "lib/host/host_executor.hpp"

#include <algorithm>
#include <cstring>

#include "lib/reduce/streaming.hpp"

namespace tutti {
namespace {

using enum Need::Kind;

// Signatures are random, so one that is closer than this differs only by a count.
constexpr uint64_t plausible_count = uint64_t{1} << 48;

void grow(std::vector<std::byte>& memory, size_t size) {
  if (memory.size() < size) memory.resize(size);
}

// This comes before anything made of the messages is passed on, since it may show them worthless.
void release(std::span<const StepPeer> receives) {
  for (const StepPeer& source : receives) {
    if (!source.link->release()) [[unlikely]] {
      throw BadMessage(BadMessage::Kind::withdrawn, source.peer);
    }
  }
}

}  // namespace

void Executor::lay_out() {
  tiling_ = prepared_->tiling_of(*operation_);
  lending_ = tiling_.lending;
  iteration_ = 0;
  is_cut_ = false;
  grow(scratch_, prepared_->scratch_bytes(tiling_));
  bases_[size_t(Place::scratch)] = reinterpret_cast<uintptr_t>(scratch_.data());
  if (operation_->factor) {
    const int blocks = prepared_->bound_plan->plan.shape.message_blocks;
    grow(scaled_, blocks * tiling_.slice * prepared_->element_size);
  }
}

[[gnu::flatten]] bool Executor::advance(Backoff* backoff) {
  moved_ = false;
  backoff_ = backoff;
  if (!prepared_->bound_plan->bound && !bind()) [[unlikely]] {
    return false;
  }
  const bool through = is_single_tile_ ? run_cues() : run_tiles();
  const StepPeer* busy = flush();
  return through && (busy == nullptr || stall({reading, busy->peer}));
}

[[gnu::noinline]] bool Executor::bind() {
  const bool is_first_try = need_.peer < 0;
  if (!is_first_try && !links_.collect()) return false;
  const std::optional<int> missing = prepared_->bound_plan->bind(links_, is_first_try);
  return !missing || stall({link, *missing});
}

bool Executor::run_cues() {
  const std::span<const PreparedStep> cues = prepared_->cues;
  for (size_t step = step_; step < cues.size(); step_ = ++step, moved_ = true) {
    const PreparedStep& cue = cues[step];
    if (!perform(*cue.action, std::span<const Segment, 1>(&cue.segment, 1), cue.segment.count)) {
      return false;
    }
  }
  return true;
}

[[gnu::noinline]] bool Executor::run_tiles() {
  const std::span<BoundStep> actions = prepared_->bound_plan->actions;
  const size_t iterations = tiling_.tiles + prepared_->bound_plan->plan.stages - 1;
  for (; iteration_ < iterations; ++iteration_, step_ = 0) {
    for (; step_ < actions.size(); ++step_, is_cut_ = false) {
      BoundStep& action = actions[step_];
      const size_t tile = iteration_ - action.stage;
      if (tile >= tiling_.tiles) continue;  // Also if it has wrapped.
      if (!is_cut_) count_ = prepared_->cut(*operation_, tiling_, action, tile, segments_);
      is_cut_ = true;
      // The first tile travels even if it is empty, since it carries the signature.
      if (count_ == 0 && tile > 0) continue;
      // Only its two ends can check the count of a pairwise block, so its messages carry that too.
      if (operation_->call.pairwise()) {
        const auto& side = action.from == Place::peer ? operation_->outs : operation_->ins;
        signature_ = call_signature_ + side[action.blocks.front()].count;
      }
      if (!perform(action, std::span<const Segment>(segments_), count_)) return false;
      moved_ = true;
    }
  }
  return true;
}

// Does a step on one tile, or nothing at all if it would have to wait.
template <size_t Extent>
bool Executor::perform(BoundStep& action, std::span<const Segment, Extent> segments, size_t count) {
  bool fetched = true;
  for (const StepPeer& source : action.receives) {
    const Message* arrived = backoff_ != nullptr && Extent == 1 ? backoff_->spin_peek(*source.link)
                                                                : source.link->peek();
    if (arrived == nullptr) return stall({message, source.peer});
    Term& term = action.terms[source.term];
    if (arrived->signature != signature_ || arrived->size != count * prepared_->width(term.partial))
        [[unlikely]] {
      reject(*arrived, source.peer);
    }
    term.data = arrived->data;
    fetched &= term.data != nullptr;
  }
  const size_t width = prepared_->width(action.partial);
  for (const StepPeer& target : action.sends) {
    if (!target.link->has_room(count * width)) return stall({room, target.peer});
  }
  const bool keeps = action.to != Place::peer;
  const bool is_contiguous = segments.size() == 1;
  if (!fetched) {
    const bool lands = keeps && is_contiguous && action.terms.size() == 1;
    if (!fetch(action, lands ? address(segments.front(), action.to) : nullptr)) return false;
  }

  // The result may lie in this rank's blocks, at once or when it has been made there.
  Place place = action.to;
  if (keeps) {
    for (const Segment& segment : segments)
      produce<Extent>(address(segment, action.to), segment, action);
    release(action.receives);
    if (action.sends.empty()) return true;
  } else if (action.receives.empty() &&
             (Extent == 1 || action.from != Place::input || !operation_->factor)) {
    place = action.from;
  }
  if (place != Place::peer && is_contiguous) {
    send(action.sends, {address(segments.front(), place), count * width}, place);
    return true;
  }

  // Otherwise it is put together in the first link's slot.
  Link& first = *action.sends.front().link;
  std::byte* const slot = first.reserve(count * width);
  std::byte* next = slot;
  for (const Segment& segment : segments) {
    if (keeps) {
      std::memcpy(next, address(segment, place), segment.count * width);
    } else {
      produce<Extent>(next, segment, action);
    }
    next += segment.count * width;
  }
  if (!keeps) release(action.receives);
  first.commit(signature_);
  send(std::span(action.sends).subspan(1), {slot, count * width}, Place::peer);
  return true;
}

// Copies or reduces one piece of the sources to `out`.
template <size_t Extent>
void Executor::produce(std::byte* out, const Segment& segment, BoundStep& action) {
  if (segment.count == 0) return;
  const std::span<Term> terms = action.terms;
  if (action.from != Place::peer) terms[action.own_term].data = address(segment, action.from);
  if (Extent != 1 && action.from == Place::input && operation_->factor) {
    scale(scaled_.data(), address(segment, action.from), segment.count,
          static_cast<tutti_dtype>(operation_->call.dtype), *operation_->factor);
    terms[action.own_term].data = scaled_.data();
  }
  if (Extent != 1 && tiling_.streams && action.is_last_use && out != terms.front().data) {
    if (terms.size() > 1) {
      return stream_combination(prepared_->reduction, prepared_->element_size, out, terms,
                                segment.count, prepared_->ranks);
    }
    stream_copy(out, terms.front().data, segment.count * prepared_->element_size);
  } else if (terms.size() > 1) {
    prepared_->reduction.combine(out, terms, segment.count, action.partial ? 0 : prepared_->ranks);
  } else if (out != terms.front().data) {
    std::memcpy(out, terms.front().data, segment.count * prepared_->width(action.partial));
  }
  if constexpr (Extent != 1) {
    for (Term& term : terms) term.data += segment.count * prepared_->width(term.partial);
  }
}

[[gnu::noinline]] void Executor::reject(const Message& arrived, int peer) const {
  const uint64_t sent = arrived.signature - call_signature_;
  if (operation_->call.pairwise() && sent < plausible_count) {
    throw BadMessage(BadMessage::Kind::other_count, peer, sent, signature_ - call_signature_);
  }
  throw BadMessage(BadMessage::Kind::other_call, peer);
}

[[gnu::noinline]] bool Executor::fetch(BoundStep& action, std::byte* target) {
  std::optional<int> incomplete;
  for (const StepPeer& source : action.receives) {
    Term& term = action.terms[source.term];
    if (term.data == nullptr) term.data = source.link->fetch(target);
    if (term.data == nullptr) incomplete = incomplete.value_or(source.peer);
  }
  return !incomplete || stall({message, *incomplete});
}

// An output never changes once it is written, and scratch does soon.
void Executor::send(std::span<const StepPeer> sends, std::span<const std::byte> bytes, Place from) {
  const bool lasts = lending_ != Lending::copy &&
                     (from == Place::output ||
                      (from == Place::input && (!operation_->in_place ||
                                                prepared_->bound_plan->plan.lends_input_in_place)));
  Lending lending = lasts ? lending_ : Lending::copy;
  for (const StepPeer& target : sends) {
    const std::byte* staged = target.link->send(signature_, bytes, lending);
    if (staged != bytes.data()) lending = Lending::copy;
    bytes = {staged, bytes.size()};
  }
}

bool Executor::stall(Need need) {
  moved_ |= need != need_;
  need_ = need;
  return false;
}

// Returns one whose link is still busy.
const StepPeer* Executor::flush() {
  const StepPeer* busy = nullptr;
  for (const StepPeer& receiver : prepared_->bound_plan->receivers) {
    if (!receiver.link->busy()) continue;
    receiver.link->flush();
    if (receiver.link->busy()) busy = &receiver;
  }
  return busy;
}

int Executor::awaited_peer() const {
  return need_.kind == room ? links_.peer_of(links_[need_.peer]->blocked_by()) : need_.peer;
}

std::optional<int> Executor::find_lost_peer() {
  if (need_.kind == link) return std::nullopt;
  if (links_[awaited_peer()]->closed()) return awaited_peer();
  if (need_.kind != message) return std::nullopt;
  const BoundStep& action =
      is_single_tile_ ? *prepared_->cues[step_].action : prepared_->bound_plan->actions[step_];
  for (const StepPeer& source : action.receives) {
    // A look at the awaited link could take in its message, and leave nothing to end the sleep.
    if (source.peer == need_.peer) continue;
    if (source.link->peek() == nullptr && source.link->closed()) return source.peer;
  }
  return std::nullopt;
}

}  // namespace tutti
