#include "lib/gpu/loans.hpp"

#include "lib/modules/regions.hpp"

namespace tutti::device {
namespace {

bool is_mapped(const Offer& offer) {
  return std::ranges::any_of(offer.mapped, [](auto& at) { return at != Offer::not_mapped; });
}

// CUDA forbids freeing what a peer has mapped, and the owner is about to. A peer that is dead or
// stopped never answers, so the wait is bounded.
void withdraw(Board& board, int owner, std::span<Offer> offers) {
  for (Offer& offer : offers) offer.state = Offer::State::withdrawn;
  board.announce();
  const double deadline = now() + (word(board.seats[owner].aborted) != 0 ? 0.2 : 5);
  // Once an offer is unmapped, another thread may open it for another buffer.
  const auto is_pending = [](const Offer& offer) {
    return offer.state == Offer::State::withdrawn && is_mapped(offer);
  };
  for (uint32_t seen = board.news; std::ranges::any_of(offers, is_pending) && now() < deadline;
       seen = board.news) {
    board.await_news(seen, max_sleep_seconds);
  }
}

}  // namespace

// Lives as long as the buffer is registered. It has no offer if the buffer cannot be lent.
class Loans::Posting {
 public:
  Posting(std::shared_ptr<char> token, const Circle& circle, Offer* its)
      : offer(its), token_(std::move(token)), board_(circle.board()), owner_(circle.index()) {}
  Posting(const Posting&) = delete;
  ~Posting() {
    const std::shared_ptr<Board> board = board_.lock();
    if (board && offer != nullptr) withdraw(*board, owner_, {offer, 1});
  }

  Offer* const offer;

 private:
  std::shared_ptr<char> token_;
  std::weak_ptr<Board> board_;
  int owner_;
};

Loans::~Loans() {
  Board& board = *circle_.board();
  for (int owner = 0; owner < circle_.size(); ++owner) {
    for (Offer& offer : board.offers[owner]) unmap(owner, offer);
  }
  withdraw(board, circle_.index(), board.offers[circle_.index()]);
}

std::optional<Loan> Loans::lend(Extent bytes, uint64_t ticket) {
  if (bytes.size == 0) return std::nullopt;
  const auto posting = std::static_pointer_cast<Posting>(per_process<Regions>().keep(
      {reinterpret_cast<const std::byte*>(bytes.start), bytes.size}, token_.get(),
      [this](std::span<std::byte> buffer) { return post(buffer); }));
  if (!posting || posting->offer == nullptr) return std::nullopt;
  Offer& offer = *posting->offer;
  Loan loan{};
  for (int peer = 0; peer < circle_.size(); ++peer) {
    if (peer == circle_.index()) continue;
    const Address there = offer.mapped[peer];
    if (there == Offer::not_mapped || there == Offer::not_usable) return std::nullopt;
    loan[peer] = there - offer.address;
  }
  offer.last_ticket = ticket;
  return loan;
}

// What can be exported is from cudaMalloc, and so can also be read by a thread on another device.
std::shared_ptr<Loans::Posting> Loans::post(std::span<std::byte> buffer) {
  Board& board = *circle_.board();
  auto& offers = board.offers[circle_.index()];
  const auto offer = std::ranges::find_if(offers, [](const Offer& its) {
    return its.state == Offer::State::withdrawn && !is_mapped(its);
  });
  const auto exported = circle_.gpu().export_memory(address_of(buffer.data()), buffer.size());
  if (offer == offers.end() || !exported)
    return std::make_shared<Posting>(token_, circle_, nullptr);
  offer->exported = *exported;
  offer->address = address_of(buffer.data());
  offer->last_ticket = 0;
  offer->state = Offer::State::open;
  board.announce();
  return std::make_shared<Posting>(token_, circle_, &*offer);
}

bool Loans::tend() {
  Board& board = *circle_.board();
  const int me = circle_.index();
  bool settled = true;
  for (int owner = 0; owner < circle_.size(); ++owner) {
    for (Offer& offer : board.offers[owner]) {
      const bool wanted = offer.state == Offer::State::open;
      if (owner == me || wanted == (offer.mapped[me] != Offer::not_mapped)) continue;
      if (wanted) {
        map(owner, offer);
      } else if (word(circle_.seat().finished) >=
                 std::min<uint64_t>(offer.last_ticket, board.issues[me].ticket)) {
        unmap(owner, offer);
      } else {
        settled = false;
      }
    }
  }
  return settled;
}

// The owner withdraws and then looks at `mapped`, and this does the reverse, so one sees the other.
void Loans::map(int owner, Offer& offer) {
  std::atomic<Address>& mapped = offer.mapped[circle_.index()];
  mapped = Offer::not_usable;
  if (offer.state != Offer::State::open) return unmap(owner, offer);
  try {
    mapped = circle_.fellow(owner).same_process
                 ? offer.address
                 : circle_.gpu().open(offer.exported.handle) + offer.exported.offset;
  } catch (const Failure&) {
    // The owner goes on staging it.
  }
}

void Loans::unmap(int owner, Offer& offer) {
  std::atomic<Address>& mapped = offer.mapped[circle_.index()];
  if (mapped == Offer::not_mapped) return;
  if (mapped != Offer::not_usable && !circle_.fellow(owner).same_process) {
    circle_.gpu().close(mapped - offer.exported.offset);
  }
  mapped = Offer::not_mapped;
  circle_.board()->announce();
}

}  // namespace tutti::device
