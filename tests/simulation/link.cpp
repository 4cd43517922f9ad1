#include "tests/simulation/link.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tutti::simulation {
namespace {

constexpr int poison_byte = 0xdb;

const std::byte* source_of(const InFlight& sent) {
  return sent.lent != nullptr ? sent.lent : sent.slab->data();
}

void check_loan(const InFlight& sent) {
  require(sent.lent == nullptr || std::memcmp(sent.lent, sent.slab->data(), sent.size) == 0,
          "lent bytes changed before the peer had read them");
}

}  // namespace

Kind Kind::random(World& world) {
  Dice& dice = world.dice;
  return {.shares_window = dice.one_in(2),
          .depth = dice.one_in(3) ? size_t{64} : size_t{link_depth},
          .window_size = dice.one_in(4) ? 2 * window_bytes : window_bytes,
          .inline_limit = dice.one_in(2) ? 0 : world.spread(13),
          .returns_block = dice.one_in(2),
          .lends = static_cast<Lends>(dice.below(3)),
          .needs_flush = dice.one_in(3),
          .stays_busy = dice.one_in(4),
          .fetches = dice.one_in(2),
          .latency = 1 + world.spread(10)};
}

// One more byte, so that even an empty slab has an address of its own.
Slab::Slab(size_t size) : memory_(new std::byte[size + 1]), size_(size) { poison(); }

Slab::Slab(std::span<const std::byte> bytes)
    : memory_(new std::byte[bytes.size() + 1]), size_(bytes.size()) {
  std::ranges::copy(bytes, data());
}

void Slab::poison() const {
  std::memset(data(), poison_byte, size_);
  // The compiler would leave out a store to memory that is about to be freed.
  asm volatile("" : : "r"(data()) : "memory");
}

SimulatedLink::SimulatedLink(World& world, const Kind& kind, SharedWindow& window,
                             std::shared_ptr<Wire> wire, int side, const FaultHook& fault_hook)
    : world_(world),
      kind_(kind),
      window_(window),
      fault_hook_(fault_hook),
      wire_(std::move(wire)),
      rank_(wire_->ranks[side]),
      peer_(wire_->ranks[1 - side]),
      out_(wire_->pipes[side]),
      in_(wire_->pipes[1 - side]) {
  window_.users.push_back(this);
  ++window_.links;
  if (kind.shares_window && !kind.hides_window) set_window(&window);
}

// Only messages that kept this end busy can go missing.
SimulatedLink::~SimulatedLink() {
  std::erase(window_.users, this);
  give_up_claims();
  bool losing = false;
  for (size_t index = out_.released; index < out_.messages.size(); ++index) {
    InFlight& sent = out_.messages[index];
    losing |= sent.keeps_busy && world_.dice.one_in(3);
    sent.lost |= losing;
    if (std::exchange(sent.lent, nullptr) == nullptr) continue;
    sent.withdrawn = true;
    sent.slab = std::make_shared<Slab>(sent.size);
  }
  close_wire();
}

void SimulatedLink::cut() {
  for (Pipe& pipe : wire_->pipes) {
    const size_t unread = pipe.messages.size() - pipe.released;
    for (size_t lost = world_.dice.below(unread + 1); lost > 0; --lost) {
      pipe.messages[pipe.messages.size() - lost].lost = true;
    }
  }
  close_wire();
}

// An end sees the closing only after all else that it is going to see.
void SimulatedLink::close_wire() {
  if (is_broken()) return;
  wire_->closed_at =
      std::max({later(), out_.last_arrival, out_.last_freed, in_.last_arrival, in_.last_freed});
  for (const int rank : wire_->ranks) world_.wake(rank, wire_->closed_at);
}

void SimulatedLink::notice_closing() {
  if (closed() || world_.now < wire_->closed_at) return;
  set_closed();
  give_up_claims();
}

void SimulatedLink::give_up_claims() {
  for (InFlight& sent : out_.messages) {
    if (!sent.claim) continue;
    --std::exchange(sent.claim, nullptr)->readers;
    world_.wake(rank_, world_.now);
  }
}

void SimulatedLink::enter() {
  ++world_.now;
  returned_.reset();
  fault_hook_(*this);
}

void SimulatedLink::refresh() {
  for (; out_.released > 0 && out_.messages.front().freed_at <= world_.now; --out_.released) {
    out_.messages.pop_front();
    --out_.departed;
  }
  if (!busy()) return;
  set_busy(out_.departed < out_.messages.size() ||
           std::ranges::any_of(out_.messages, &InFlight::keeps_busy));
}

bool SimulatedLink::has_room(size_t size) {
  enter();
  require(size <= max_message_bytes, "a message is larger than a link has to take");
  require(!is_reserved_, "a slot was reserved and not sent");
  slot_.reset();
  window_.latest_claim.reset();
  window_.latest_slab.reset();
  room_.reset();
  refresh();
  if (out_.messages.size() >= kind_.depth) {
    world_.coverage.meet("link: full");
    notice_closing();
  } else if (is_in_window(size) && !window_has_room(size)) {
    world_.coverage.meet("link: window full");
  } else {
    room_ = size;
  }
  if (!room_) set_blocked_by(find_blocker());
  return room_.has_value();
}

bool SimulatedLink::window_has_room(size_t size) {
  for (auto& claims = window_.claims; !claims.empty(); claims.pop_front()) {
    if (claims.front()->readers > 0 || claims.front()->free_at > world_.now) break;
    window_.used -= claims.front()->size;
  }
  return window_.used + size <= kind_.window_size;
}

const Link& SimulatedLink::find_blocker() const {
  if (out_.messages.size() >= kind_.depth || window_.claims.empty()) return *this;
  for (const SimulatedLink* link : window_.users) {
    const auto& messages = link->out_.messages;
    if (std::ranges::count(messages, window_.claims.front(), &InFlight::claim) > 0) return *link;
  }
  // The room is on its way back, so any link that works will do.
  const auto works = std::ranges::find(window_.users, false, &SimulatedLink::is_broken);
  return works == window_.users.end() ? *this : **works;
}

void SimulatedLink::use_room(size_t size) {
  require(room_ && size <= *room_, "a message was sent on a link that had not promised room");
  room_.reset();
}

void SimulatedLink::claim_window(const std::shared_ptr<Slab>& slab, const std::byte* data) {
  require(!window_.latest_claim, "a message was staged twice in a window with room for one copy");
  const size_t size = slab->bytes().size();
  window_.latest_claim =
      window_.claims.emplace_back(std::make_shared<SharedWindow::Claim>(SharedWindow::Claim{size}));
  window_.used += size;
  window_.latest_slab = slab;
  window_.latest_data = data;
}

const std::byte* SimulatedLink::send(uint64_t signature, std::span<const std::byte> bytes,
                                     Lending lending) {
  enter();
  if (std::exchange(is_reserved_, false)) {
    require(bytes.data() == slot_->data() && bytes.size() == slot_->bytes().size() &&
                lending == Lending::copy,
            "a slot was reserved, and something else was sent");
    post({signature, bytes.size(), slot_});
    return bytes.data();
  }
  use_room(bytes.size());
  InFlight sent{signature, bytes.size()};
  const bool is_large = !is_inline(bytes.size());
  const bool is_staged =
      is_in_window(bytes.size()) && window_.latest_claim && bytes.data() == window_.latest_data;
  sent.slab = is_staged ? window_.latest_slab : std::make_shared<Slab>(bytes);
  if (lending != Lending::copy && is_large && !bytes.empty() &&
      kind_.lends != Kind::Lends::nothing &&
      (kind_.lends == Kind::Lends::always || world_.dice.one_in(2))) {
    sent.lent = bytes.data();
    world_.coverage.meet("link: lends");
  }

  const std::byte* result = bytes.data();
  if (is_staged) {
    world_.coverage.meet("link: finds the bytes in its window");
  } else if (kind_.returns_block && is_large && sent.lent == nullptr) {
    world_.coverage.meet("link: returns its own block");
    if (!kind_.shares_window) returned_ = std::make_unique<Slab>(bytes);
    result = kind_.shares_window ? sent.slab->data() : returned_->data();
  }
  if (is_in_window(bytes.size()) && !is_staged) claim_window(sent.slab, result);
  post(std::move(sent));
  return result;
}

std::byte* SimulatedLink::reserve(size_t size) {
  enter();
  use_room(size);
  is_reserved_ = true;
  slot_ = std::make_shared<Slab>(size);
  if (is_in_window(size)) claim_window(slot_, slot_->data());
  return slot_->data();
}

void SimulatedLink::post(InFlight sent) {
  if (is_in_window(sent.size) && !closed()) {
    sent.claim = window_.latest_claim;
    ++sent.claim->readers;
  }
  sent.keeps_busy =
      sent.lent != nullptr || (kind_.stays_busy && sent.size > 0 && !is_inline(sent.size));
  sent.lost = is_broken();
  if (sent.keeps_busy || kind_.needs_flush) set_busy(true);
  out_.messages.push_back(std::move(sent));
  if (kind_.needs_flush) return world_.wake(rank_, world_.now);
  depart();
}

void SimulatedLink::depart() {
  InFlight& sent = out_.messages[out_.departed++];
  if (is_broken()) return;
  sent.arrives_at = out_.last_arrival = std::max(out_.last_arrival, later());
  world_.wake(peer_, sent.arrives_at);
}

void SimulatedLink::flush() {
  enter();
  if (!is_broken() && out_.departed < out_.messages.size()) {
    world_.coverage.meet("link: moves a message only in flush");
    while (out_.departed < out_.messages.size() && !world_.dice.one_in(3)) depart();
    if (out_.departed < out_.messages.size()) world_.wake(rank_, later());
  }
  refresh();
  if (busy()) notice_closing();
}

InFlight& SimulatedLink::incoming() const {
  require(has_message_, "a message was fetched or released that `peek` had not shown");
  return in_.messages[in_.released];
}

const Message* SimulatedLink::peek() {
  enter();
  if (!has_message_) {
    const InFlight* next = in_.released < in_.departed ? &in_.messages[in_.released] : nullptr;
    if (next == nullptr || next->lost || next->arrives_at > world_.now) {
      notice_closing();
      return nullptr;
    }
    has_message_ = true;
  }
  const InFlight& sent = incoming();
  message_ = {sent.signature, sent.size, source_of(sent)};
  // A link need not remember in the message that its bytes have been fetched.
  if (kind_.fetches && !is_inline(sent.size)) {
    message_.data = fetched_ != nullptr && world_.dice.one_in(2) ? fetched_ : nullptr;
  }
  return &message_;
}

// The bytes come in pieces, from the end, and until then the target holds poison.
const std::byte* SimulatedLink::fetch(std::byte* target) {
  enter();
  const InFlight& sent = incoming();
  require(message_.data == nullptr, "a message was fetched that had come with its bytes");
  if (!std::exchange(is_fetching_, true)) {
    target_ = target;
    missing_ = sent.size;
    if (target == nullptr || world_.dice.one_in(8)) {
      landing_ = std::make_unique<Slab>(sent.size);
    } else {
      std::memset(target, poison_byte, sent.size);
      world_.coverage.meet("link: fetches into the caller's buffer");
    }
  }
  require(target == target_, "two fetches of one message named different targets");
  if (fetched_ != nullptr) return fetched_;
  if (sent.lost) {
    notice_closing();
    return nullptr;
  }

  std::byte* const to = landing_ ? landing_->data() : target;
  const size_t left = closed() || world_.dice.one_in(2) ? 0 : world_.dice.below(missing_ + 1);
  std::memcpy(to + left, source_of(sent) + left, missing_ - left);
  missing_ = left;
  if (left > 0) {
    world_.coverage.meet("link: fetches in pieces");
    world_.wake(rank_, later());
    return nullptr;
  }
  check_loan(sent);
  return fetched_ = to;
}

bool SimulatedLink::release() {
  enter();
  InFlight& sent = incoming();
  require(message_.data != nullptr || fetched_ != nullptr, "a message was released unread");
  if (fetched_ == nullptr) check_loan(sent);
  has_message_ = is_fetching_ = false;
  fetched_ = nullptr;
  landing_.reset();
  sent.slab.reset();
  ++in_.released;

  const Time freed_at = in_.last_freed = std::max(in_.last_freed, later());
  if (!is_broken()) sent.freed_at = freed_at;
  if (const std::shared_ptr claim = std::exchange(sent.claim, nullptr)) {
    --claim->readers;
    claim->free_at = std::max(claim->free_at, freed_at);
  }
  world_.wake(peer_, freed_at);
  if (sent.withdrawn) world_.coverage.meet("link: withdraws what was lent");
  return !sent.withdrawn;
}

}  // namespace tutti::simulation
