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
void release(std::span<const Port> inlets) {
  for (const Port& inlet : inlets) {
    if (!inlet.link->release()) [[unlikely]] {
      throw BadMessage(BadMessage::Kind::withdrawn, inlet.peer);
    }
  }
}

}  // namespace

void Executor::lay_out() {
  tiling_ = recipe_->tiling_of(*operation_);
  lending_ = tiling_.lending;
  iteration_ = 0;
  is_cut_ = false;
  grow(scratch_, recipe_->scratch_bytes(tiling_));
  bases_[size_t(Place::scratch)] = reinterpret_cast<uintptr_t>(scratch_.data());
  if (operation_->factor) {
    const int blocks = recipe_->routine->plan.shape.message_blocks;
    grow(scaled_, blocks * tiling_.slice * recipe_->element_size);
  }
}

[[gnu::flatten]] bool Executor::advance(Backoff* backoff) {
  moved_ = false;
  backoff_ = backoff;
  if (!recipe_->routine->bound && !bind()) [[unlikely]] {
    return false;
  }
  const bool through = is_brief_ ? run_cues() : run_tiles();
  const Port* busy = flush();
  return through && (busy == nullptr || stall({reading, busy->peer}));
}

[[gnu::noinline]] bool Executor::bind() {
  const bool is_first_try = need_.peer < 0;
  if (!is_first_try && !links_.collect()) return false;
  const std::optional<int> missing = recipe_->routine->bind(links_, is_first_try);
  return !missing || stall({link, *missing});
}

bool Executor::run_cues() {
  const std::span<const Cue> cues = recipe_->cues;
  for (size_t step = step_; step < cues.size(); step_ = ++step, moved_ = true) {
    const Cue& cue = cues[step];
    if (!perform(*cue.action, std::span<const Piece, 1>(&cue.piece, 1), cue.piece.count)) {
      return false;
    }
  }
  return true;
}

[[gnu::noinline]] bool Executor::run_tiles() {
  const std::span<Action> actions = recipe_->routine->actions;
  const size_t iterations = tiling_.tiles + recipe_->routine->plan.stages - 1;
  for (; iteration_ < iterations; ++iteration_, step_ = 0) {
    for (; step_ < actions.size(); ++step_, is_cut_ = false) {
      Action& action = actions[step_];
      const size_t tile = iteration_ - action.stage;
      if (tile >= tiling_.tiles) continue;  // Also if it has wrapped.
      if (!is_cut_) count_ = recipe_->cut(*operation_, tiling_, action, tile, pieces_);
      is_cut_ = true;
      // The first tile travels even if it is empty, since it carries the signature.
      if (count_ == 0 && tile > 0) continue;
      // Only its two ends can check the count of a pairwise block, so its messages carry that too.
      if (operation_->call.pairwise()) {
        const auto& side = action.from == Place::peer ? operation_->outs : operation_->ins;
        signature_ = call_signature_ + side[action.blocks.front()].count;
      }
      if (!perform(action, std::span<const Piece>(pieces_), count_)) return false;
      moved_ = true;
    }
  }
  return true;
}

// Does a step on one tile, or nothing at all if it would have to wait.
template <size_t Extent>
bool Executor::perform(Action& action, std::span<const Piece, Extent> pieces, size_t count) {
  bool fetched = true;
  for (const Port& inlet : action.inlets) {
    const Message* arrived =
        backoff_ != nullptr && Extent == 1 ? backoff_->linger(*inlet.link) : inlet.link->peek();
    if (arrived == nullptr) return stall({message, inlet.peer});
    Term& term = action.terms[inlet.term];
    if (arrived->signature != signature_ || arrived->size != count * recipe_->width(term.partial))
        [[unlikely]] {
      reject(*arrived, inlet.peer);
    }
    term.data = arrived->data;
    fetched &= term.data != nullptr;
  }
  const size_t width = recipe_->width(action.partial);
  for (const Port& outlet : action.outlets) {
    if (!outlet.link->has_room(count * width)) return stall({room, outlet.peer});
  }
  const bool keeps = action.to != Place::peer;
  const bool in_one_piece = pieces.size() == 1;
  if (!fetched) {
    const bool lands = keeps && in_one_piece && action.terms.size() == 1;
    if (!fetch(action, lands ? address(pieces.front(), action.to) : nullptr)) return false;
  }

  // The result may lie in this rank's blocks, at once or when it has been made there.
  Place place = action.to;
  if (keeps) {
    for (const Piece& piece : pieces) produce<Extent>(address(piece, action.to), piece, action);
    release(action.inlets);
    if (action.outlets.empty()) return true;
  } else if (action.inlets.empty() &&
             (Extent == 1 || action.from != Place::input || !operation_->factor)) {
    place = action.from;
  }
  if (place != Place::peer && in_one_piece) {
    send(action.outlets, {address(pieces.front(), place), count * width}, place);
    return true;
  }

  // Otherwise it is put together in the first link's slot.
  Link& first = *action.outlets.front().link;
  std::byte* const slot = first.reserve(count * width);
  std::byte* next = slot;
  for (const Piece& piece : pieces) {
    if (keeps) {
      std::memcpy(next, address(piece, place), piece.count * width);
    } else {
      produce<Extent>(next, piece, action);
    }
    next += piece.count * width;
  }
  if (!keeps) release(action.inlets);
  first.commit(signature_);
  send(std::span(action.outlets).subspan(1), {slot, count * width}, Place::peer);
  return true;
}

// Copies or reduces one piece of the sources to `out`.
template <size_t Extent>
void Executor::produce(std::byte* out, const Piece& piece, Action& action) {
  if (piece.count == 0) return;
  const std::span<Term> terms = action.terms;
  if (action.from != Place::peer) terms[action.own_term].data = address(piece, action.from);
  if (Extent != 1 && action.from == Place::input && operation_->factor) {
    scale(scaled_.data(), address(piece, action.from), piece.count,
          static_cast<tutti_dtype>(operation_->call.dtype), *operation_->factor);
    terms[action.own_term].data = scaled_.data();
  }
  if (Extent != 1 && tiling_.streams && action.is_last_use && out != terms.front().data) {
    if (terms.size() > 1) {
      return stream_combination(recipe_->reduction, recipe_->element_size, out, terms, piece.count,
                                recipe_->ranks);
    }
    stream_copy(out, terms.front().data, piece.count * recipe_->element_size);
  } else if (terms.size() > 1) {
    recipe_->reduction.combine(out, terms, piece.count, action.partial ? 0 : recipe_->ranks);
  } else if (out != terms.front().data) {
    std::memcpy(out, terms.front().data, piece.count * recipe_->width(action.partial));
  }
  if constexpr (Extent != 1) {
    for (Term& term : terms) term.data += piece.count * recipe_->width(term.partial);
  }
}

[[gnu::noinline]] void Executor::reject(const Message& arrived, int peer) const {
  const uint64_t sent = arrived.signature - call_signature_;
  if (operation_->call.pairwise() && sent < plausible_count) {
    throw BadMessage(BadMessage::Kind::other_count, peer, sent, signature_ - call_signature_);
  }
  throw BadMessage(BadMessage::Kind::other_call, peer);
}

[[gnu::noinline]] bool Executor::fetch(Action& action, std::byte* target) {
  std::optional<int> incomplete;
  for (const Port& inlet : action.inlets) {
    Term& term = action.terms[inlet.term];
    if (term.data == nullptr) term.data = inlet.link->fetch(target);
    if (term.data == nullptr) incomplete = incomplete.value_or(inlet.peer);
  }
  return !incomplete || stall({message, *incomplete});
}

// An output never changes once it is written, and scratch does soon.
void Executor::send(std::span<const Port> outlets, std::span<const std::byte> bytes, Place from) {
  const bool lasts = lending_ != Lending::copy &&
                     (from == Place::output ||
                      (from == Place::input &&
                       (!operation_->in_place || recipe_->routine->plan.lends_input_in_place)));
  Lending lending = lasts ? lending_ : Lending::copy;
  for (const Port& outlet : outlets) {
    const std::byte* staged = outlet.link->send(signature_, bytes, lending);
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
const Port* Executor::flush() {
  const Port* busy = nullptr;
  for (const Port& receiver : recipe_->routine->receivers) {
    if (!receiver.link->busy()) continue;
    receiver.link->flush();
    if (receiver.link->busy()) busy = &receiver;
  }
  return busy;
}

int Executor::culprit() const {
  return need_.kind == room ? links_.peer_of(links_[need_.peer]->obstacle()) : need_.peer;
}

std::optional<int> Executor::find_lost_peer() {
  if (need_.kind == link) return std::nullopt;
  if (links_[culprit()]->closed()) return culprit();
  if (need_.kind != message) return std::nullopt;
  const Action& action =
      is_brief_ ? *recipe_->cues[step_].action : recipe_->routine->actions[step_];
  for (const Port& inlet : action.inlets) {
    // A look at the awaited link could take in its message, and leave nothing to end the sleep.
    if (inlet.peer == need_.peer) continue;
    if (inlet.link->peek() == nullptr && inlet.link->closed()) return inlet.peer;
  }
  return std::nullopt;
}

}  // namespace tutti
