#include "lib/engine/executor.hpp"

#include <algorithm>
#include <cstring>

namespace tutti {
namespace {

using enum Need::Kind;

// A call that lends must wait at its end for the borrowers, which below this costs more than a
// copy.
constexpr size_t min_lending_bytes = 32 << 10;
// Signatures are random, so one that is closer than this differs only by a count.
constexpr uint64_t plausible_count = uint64_t{1} << 48;

void copy(std::byte* to, const std::byte* from, size_t size) {
  if (to != from && size > 0) std::memcpy(to, from, size);
}

template <class T>
void grow(std::vector<T>& vector, size_t size) {
  if (vector.size() < size) [[unlikely]] {
    vector.resize(size);
  }
}

}  // namespace

void Executor::start(const Operation& operation, const Recipe& recipe, uint64_t signature) {
  using enum Collective;
  operation_ = &operation;
  recipe_ = &recipe;
  plan_ = &recipe.routine->plan;
  call_signature_ = signature;
  iteration_ = step_ = 0;
  is_cut_ = false;
  need_ = {};

  size_t longest = operation.call.count;
  tiling_ = recipe.tiling;
  if (operation.call.uneven) {
    longest = std::max(std::ranges::max(operation.ins, {}, &Block::count).count,
                       std::ranges::max(operation.outs, {}, &Block::count).count);
    tiling_ = tiling_of(recipe, longest);
  }
  const Collective collective = operation.call.collective;
  const size_t bytes = longest * recipe.element_size;
  const bool ins = collective == reduce_scatter || collective == scatter || collective == alltoall;
  const bool outs = collective == allgather || collective == gather || collective == alltoall;
  in_stride_ = ins ? bytes : 0;
  out_stride_ = outs ? bytes : 0;

  const Lending lending = bytes >= min_lending_bytes ? Lending::lend : Lending::copy;
  const bool input_stays = !operation.in_place || plan_->lends_input_in_place;
  lending_ = {input_stays ? lending : Lending::copy, lending, Lending::copy};

  const size_t slice_bytes = tiling_.slice * recipe.reduction.partial_size;
  grow(scratch_, slice_bytes * plan_->scratch_slots * plan_->scratch_tiles);
  if (operation.factor) grow(scaled_, slice_bytes * plan_->shape.message_blocks);
}

bool Executor::advance() {
  moved_ = false;
  if (!recipe_->routine->linked && !link_up()) [[unlikely]] {
    return false;
  }
  const std::span<const Step> steps = plan_->steps;
  for (; iteration_ < tiling_.tiles + plan_->stages - 1; ++iteration_, step_ = 0) {
    for (; step_ < steps.size(); ++step_, is_cut_ = false) {
      const Step& step = steps[step_];
      const size_t tile = iteration_ - step.stage;
      if (tile >= tiling_.tiles) continue;  // Also if it has wrapped.
      if (!is_cut_) cut(step, tile);
      // The first tile travels even if it is empty, since it carries the signature.
      if (count_ == 0 && tile > 0) continue;
      if (!perform(step)) {
        flush();
        return false;
      }
      moved_ = true;
    }
  }
  const std::optional<int> busy = flush();
  return !busy || stall({reading, *busy});
}

bool Executor::link_up() {
  links_.collect();
  Routine& routine = *recipe_->routine;
  const bool asked = need_.peer >= 0;
  std::optional<int> missing;
  for (const int peer : routine.peers) {
    if (links_[peer] != nullptr) continue;
    if (!asked) links_.request(peer);
    missing = missing.value_or(peer);
  }
  if (missing) return stall({link, *missing});
  terms_.resize(std::max(terms_.size(), routine.peers.size() + 2));
  pieces_.reserve(routine.plan.shape.message_blocks);
  return routine.linked = true;
}

bool Executor::stall(Need need) {
  moved_ |= need != need_;
  need_ = need;
  return false;
}

// Returns a peer whose link is still busy.
std::optional<int> Executor::flush() {
  std::optional<int> busy;
  for (const int peer : recipe_->routine->receivers) {
    Link& to = *links_[peer];
    if (to.busy()) to.flush();
    if (to.busy()) busy = peer;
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
  for (const Operand& source : plan_->sources(plan_->steps[step_])) {
    // A look at the awaited link could take in its message, and so leave it with nothing to wake
    // us.
    if (source.place != Place::peer || source.peer == need_.peer) continue;
    if (links_[source.peer]->peek() == nullptr && links_[source.peer]->closed()) return source.peer;
  }
  return std::nullopt;
}

size_t Executor::width(const Operand& operand) const {
  return operand.partial ? recipe_->reduction.partial_size : recipe_->element_size;
}

Executor::Piece Executor::piece_of(int block, size_t tile, bool receives) {
  const Operation& operation = *operation_;
  const bool uneven = operation.call.uneven;
  const size_t begin = tile * tiling_.tile_stride + block * tiling_.block_stride;
  const size_t end =
      uneven ? (receives ? operation.outs : operation.ins)[block].count : operation.call.count;
  if (begin >= end) return {};

  // A buffer that this rank does not use may be null, and then no step names it.
  const auto within = [&](std::byte* buffer, size_t offset) {
    return buffer == nullptr ? nullptr : buffer + offset + begin * recipe_->element_size;
  };
  Piece piece{
      {uneven ? within(operation.ins[block].data, 0) : within(operation.in, block * in_stride_),
       uneven ? within(operation.outs[block].data, 0) : within(operation.out, block * out_stride_)},
      std::min(tiling_.slice, end - begin)};
  if (plan_->scratch_slots > 0 && plan_->scratch_slot[block] >= 0) {
    const size_t slot =
        tile % plan_->scratch_tiles * plan_->scratch_slots + plan_->scratch_slot[block];
    piece.at[size_t(Place::scratch)] =
        scratch_.data() + slot * tiling_.slice * recipe_->reduction.partial_size;
  }
  return piece;
}

// Finds the step's pieces in a tile. Blocks that lie side by side become one piece, which can be
// sent from where it is.
void Executor::cut(const Step& step, size_t tile) {
  const std::span<const int> blocks = plan_->blocks(step);
  const std::span<const Operand> sources = plan_->sources(step);
  const bool receives = sources.front().place == Place::peer;
  pieces_.clear();
  count_ = pieces_.emplace_back(piece_of(blocks.front(), tile, receives)).count;
  for (const int block : blocks.subspan(1)) {
    const Piece piece = piece_of(block, tile, receives);
    if (piece.count == 0) continue;
    Piece& last = pieces_.back();
    const auto follows = [&](const Operand& operand) {
      return operand.place == Place::peer ||
             piece.in(operand.place) == last.in(operand.place) + last.count * width(operand);
    };
    if (count_ == 0) {
      last = piece;
    } else if (std::ranges::all_of(sources, follows) &&
               follows(plan_->destinations(step).front())) {
      last.count += piece.count;
    } else {
      pieces_.push_back(piece);
    }
    count_ += piece.count;
  }

  // Only its two ends can check the count of a pairwise block, so its messages carry that too.
  signature_ = call_signature_;
  if (operation_->call.pairwise()) {
    signature_ += (receives ? operation_->outs : operation_->ins)[blocks.front()].count;
  }
  is_cut_ = true;
}

bool Executor::perform(const Step& step) {
  const std::span<const Operand> sources = plan_->sources(step);
  const Operand& first = plan_->destinations(step).front();
  const bool keeps = first.place != Place::peer;
  const std::span<const Operand> peers = plan_->destinations(step).subspan(keeps ? 1 : 0);
  const bool in_one_piece = pieces_.size() == 1;
  const size_t bytes = count_ * width(first);

  if (!await_messages(sources)) return false;
  for (const Operand& to : peers) {
    if (!links_[to.peer]->has_room(bytes)) return stall({room, to.peer});
  }
  const bool lands = keeps && in_one_piece && sources.size() == 1;
  if (!fetch_messages(sources, lands ? pieces_.front().in(first.place) : nullptr)) return false;

  // What goes to the peers is either in this rank's blocks, or has yet to be made.
  std::span<const Operand> makings = sources;
  if (keeps) {
    for (const Piece& piece : pieces_)
      produce(piece.in(first.place), piece, sources, first.partial);
    release(sources);
    if (peers.empty()) return true;
    makings = {&first, 1};
  }
  const Place place = makings.front().place;
  const bool is_ready = in_one_piece && makings.size() == 1 && place != Place::peer &&
                        !(place == Place::input && operation_->factor);
  if (is_ready) {
    send(peers, pieces_.front().in(place), bytes, lending_[size_t(place)]);
    return true;
  }

  Link& to = *links_[peers.front().peer];
  std::byte* const slot = to.reserve(bytes);
  std::byte* next = slot;
  for (const Piece& piece : pieces_) {
    produce(next, piece, makings, first.partial);
    next += piece.count * width(first);
  }
  release(makings);
  to.commit(signature_);
  send(peers.subspan(1), slot, bytes, Lending::copy);
  return true;
}

bool Executor::await_messages(std::span<const Operand> sources) {
  for (size_t index = 0; index < sources.size(); ++index) {
    const Operand& source = sources[index];
    if (source.place != Place::peer) continue;
    const Message* arrived = links_[source.peer]->peek();
    if (arrived == nullptr) return stall({message, source.peer});
    if (arrived->signature != signature_ || arrived->size != count_ * width(source)) [[unlikely]] {
      reject(*arrived, source.peer);
    }
    terms_[index].data = arrived->data;
  }
  return true;
}

void Executor::reject(const Message& arrived, int peer) const {
  const uint64_t sent = arrived.signature - call_signature_;
  if (operation_->call.pairwise() && sent < plausible_count) {
    throw BadMessage(BadMessage::Kind::other_count, peer, sent, signature_ - call_signature_);
  }
  throw BadMessage(BadMessage::Kind::other_call, peer);
}

bool Executor::fetch_messages(std::span<const Operand> sources, std::byte* target) {
  std::optional<int> incomplete;
  for (size_t index = 0; index < sources.size(); ++index) {
    const Operand& source = sources[index];
    if (source.place != Place::peer || terms_[index].data != nullptr) continue;
    terms_[index].data = links_[source.peer]->fetch(target);
    if (terms_[index].data == nullptr) incomplete = incomplete.value_or(source.peer);
  }
  return !incomplete || stall({message, *incomplete});
}

// Copies or reduces one piece of the sources to `out`.
void Executor::produce(std::byte* out, const Piece& piece, std::span<const Operand> sources,
                       bool partial) {
  if (piece.count == 0) return;
  const std::span terms(terms_.data(), sources.size());
  for (size_t index = 0; index < sources.size(); ++index) {
    const Operand& source = sources[index];
    terms[index].partial = source.partial;
    if (source.place != Place::peer) terms[index].data = piece.in(source.place);
    if (source.place == Place::input && operation_->factor) [[unlikely]] {
      scale(scaled_.data(), terms[index].data, piece.count, tutti_dtype(operation_->call.dtype),
            *operation_->factor);
      terms[index].data = scaled_.data();
    }
  }
  if (terms.size() == 1) {
    copy(out, terms.front().data, piece.count * width(sources.front()));
  } else {
    recipe_->reduction.combine(out, terms, piece.count, partial ? 0 : size_);
  }
  if (pieces_.size() == 1) return;
  for (size_t index = 0; index < sources.size(); ++index) {
    terms[index].data += piece.count * width(sources[index]);
  }
}

// This comes before anything made of the messages is passed on, since it may show them worthless.
void Executor::release(std::span<const Operand> sources) {
  for (const Operand& source : sources) {
    if (source.place == Place::peer && !links_[source.peer]->release()) [[unlikely]] {
      throw BadMessage(BadMessage::Kind::withdrawn, source.peer);
    }
  }
}

void Executor::send(std::span<const Operand> peers, const std::byte* data, size_t size,
                    Lending lending) {
  for (const Operand& to : peers) {
    const std::byte* staged = links_[to.peer]->send(signature_, {data, size}, lending);
    if (staged != data) lending = Lending::copy;
    data = staged;
  }
}

}  // namespace tutti
