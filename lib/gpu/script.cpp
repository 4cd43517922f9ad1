#include "lib/gpu/script.hpp"

#include <bit>

namespace tutti::device {
namespace {

// What a block reads in a few trips to memory. Up to this, more blocks would not be faster.
constexpr uint64_t block_bytes = 32 << 10;
constexpr uint64_t max_move_bytes = 1 << 30;

uint64_t bytes_read(std::span<const cuda::Move> moves) {
  uint64_t bytes = 0;
  for (const cuda::Move& move : moves) bytes += uint64_t{move.bytes} * std::popcount(move.sources);
  return bytes;
}

}  // namespace

Script::Script(Circle& circle, Loans& loans, cuda::Stream stream, const cuda::Launch& blank)
    : circle_(circle), loans_(loans), stream_(stream), next_(blank) {}

void Script::add(const cuda::Move& move) {
  if (move.bytes == 0) return;
  if (next_.all_moves == cuda::max_moves) flush();
  next_.moves[next_.all_moves++] = move;
  next_.shared_moves = next_.all_moves;
}

void Script::copy(Address to, Extent from, bool scales) {
  if (to == from.start && !scales) return;
  for (int64_t index = 0; index < from.pieces(max_move_bytes); ++index) {
    const Extent piece = from.piece(index, max_move_bytes);
    add({.own = piece.start,
         .to = to + index * max_move_bytes,
         .bytes = static_cast<uint32_t>(piece.size),
         .sources = static_cast<uint8_t>(1 << me()),
         .combines = scales,
         .scales = scales});
  }
}

void Script::offer(Extent piece, int to, const std::optional<Loan>& loan, bool scales) {
  if (piece.size == 0) return;
  if (loan) return point_to(piece.start, to, *loan);
  add({.own = piece.start,
       .bytes = static_cast<uint32_t>(piece.size),
       .sources = static_cast<uint8_t>(1 << me()),
       .slot = static_cast<int8_t>(to),
       .combines = scales,
       .scales = scales});
}

void Script::point_to(Address at, int to, const Loan& loan) {
  if (to != me()) meeting_.lent[to][cuda::one] = at + loan[to];
  for (int peer = 0; peer < size() && to == me(); ++peer) {
    meeting_.lent[peer][cuda::all] = at + loan[peer];
  }
}

void Script::take(Extent piece, int from, cuda::Audience audience) {
  add({.to = piece.start,
       .bytes = static_cast<uint32_t>(piece.size),
       .sources = static_cast<uint8_t>(1 << from),
       .audience = audience});
}

void Script::set_counts(int peer, uint64_t sent, uint64_t expected) {
  meeting_.sent[peer] = sent;
  meeting_.expected[peer] = expected;
}

void Script::meet(uint8_t ranks) {
  if (held_) launch(*held_);
  meeting_.peers = ranks & ~(1 << me());
  held_ = next_;
  held_->meeting = meeting_;
  held_->signals = held_->awaits = true;
  begin_launch();
  for (auto& lent : meeting_.lent) lent[cuda::one] = lent[cuda::all] = 0;
  if (!circle_.takes_turns()) return;

  // The stream does the waiting. The kernel that follows finds the signals there, and checks them.
  held_->rings = true;
  held_->awaits = false;
  launch(*held_);
  for (int peer = 0; peer < size(); ++peer) {
    if ((meeting_.peers >> peer & 1) == 0) continue;
    circle_.gpu().wait(stream_, circle_.address_of_word(&circle_.seat().bells[peer]),
                       circle_.expect_bell(peer));
  }
  held_->shared_moves = held_->all_moves = 0;
  held_->signals = false;
  held_->awaits = true;
}

void Script::report(const uint64_t& word, uint64_t value) {
  const std::span moves(next_.moves, next_.all_moves);
  const bool fits = held_ && held_->all_moves + moves.size() <= cuda::max_moves &&
                    bytes_read(moves) <= block_bytes;
  cuda::Launch& last = fits ? *held_ : next_;
  last.report_to = circle_.address_of_word(&word);
  last.report = value;
  if (fits) {
    for (const cuda::Move& move : moves) last.moves[last.all_moves++] = move;
    begin_launch();
  }
  flush();
}

// The stream compares the word's lower half, in a way that survives its wrapping round.
void Script::wait(const uint64_t& word, uint64_t value) {
  static_assert(std::endian::native == std::endian::little);
  flush();
  circle_.gpu().wait(stream_, circle_.address_of_word(&word), static_cast<uint32_t>(value));
}

void Script::flush() {
  if (held_) launch(*held_);
  held_.reset();
  if (next_.all_moves > 0 || next_.report_to != 0) launch(next_);
  begin_launch();
}

void Script::launch(const cuda::Launch& launch) {
  const std::span shared(launch.moves, launch.shared_moves);
  uint64_t blocks = 1;
  if (bytes_read(shared) > block_bytes) {
    // Each thread then has one pack of the longest move, if there is room for so many.
    const Extent longest{0, std::ranges::max(shared, {}, &cuda::Move::bytes).bytes};
    blocks = std::min<uint64_t>(longest.pieces(cuda::block_threads * cuda::pack_bytes),
                                circle_.max_blocks());
  }
  circle_.gpu().launch(stream_, launch, blocks);
}

void Script::begin_launch() {
  next_.shared_moves = next_.all_moves = 0;
  next_.report_to = 0;
}

}  // namespace tutti::device
