// A meeting as rank 0 sees it.
#include <fmt/format.h>

#include <set>
#include <utility>

#include "lib/bootstrap/protocol.hpp"
#include "lib/control/acceptor.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

// For how long latecomers are told of a failure, since they would otherwise wait out their timeout.
constexpr double linger_seconds = 2;
constexpr size_t max_named_ranks = 8;
// For its listeners, its shared memory and the relay.
constexpr size_t spare_descriptors = 16;

std::optional<std::string> find_difference(const Hello& mine, const Hello& theirs) {
  const auto both = [&](std::string_view what, const auto& my_value, const auto& their_value) {
    return fmt::format("the ranks differ in {}: {} has {}, but {} has {}", what, mine.describe(),
                       my_value, theirs.describe(), their_value);
  };
  if (theirs.version != mine.version) {
    return both("their version of tutti", fmt::format("wire version {}", mine.version),
                theirs.version);
  }
  if (theirs.size != mine.size) return both("size", mine.size, theirs.size);
  const auto [my_setting, their_setting] = std::ranges::mismatch(mine.settings, theirs.settings);
  if (my_setting == mine.settings.end() || their_setting == theirs.settings.end()) return {};
  return both("a setting", *my_setting, printable(*their_setting));
}

// Of another version's hello, only the start can be read.
std::optional<Hello> read_hello(std::span<const std::byte> bytes) try {
  Hello hello;
  auto rest = bytes;
  wire::read(rest, hello.version);
  wire::read(rest, hello.rank);
  if (hello.version != wire_version) return hello;
  hello = decode<Hello>(bytes);
  if (hello.rank < 0 || hello.rank >= hello.size) return std::nullopt;
  return hello;
} catch (const Malformed&) {
  return std::nullopt;
}

class Root final : public Bootstrap {
 public:
  Root(Descriptor listener, Key key, Hello hello, InitDeadline& deadline)
      : listener_(std::move(listener)),
        key_(std::move(key)),
        hello_(std::move(hello)),
        deadline_(deadline) {}

  JobInfo gather() override {
    // Seated guests seldom speak now, and to watch them all at each arrival would be quadratic.
    for (double heard_at = 0; std::ssize(seats_) + 1 < hello_.size;) {
      const bool due = deadline_.time() >= heard_at + max_sleep_seconds / 2;
      if (due) heard_at = deadline_.time();
      due ? take_turn() : wait();
      while (std::optional<Seat> newcomer = next_newcomer()) admit(std::move(*newcomer));
    }
    // Before anyone can finish, so that no guest of the next meeting finds this listener.
    listener_ = {};
    acceptor_ = {};

    JobInfo job{.job = random_number(), .root_host = hello_.host};
    for (auto& [rank, seat] : seats_) {
      if (seat.hello.host == hello_.host || !std::exchange(job.one_host, false)) continue;
      job.root_address = local_address(seat.frames.socket()).value_or(Address());
      job.own_address = job.root_address;
    }
    for (auto& [rank, seat] : seats_) seat.say(encode_message(verdict_for(seat, job)));
    return job;
  }

  std::vector<Card> exchange(const Card& mine, CardTree& tree) override {
    hear_all(tree);
    std::vector<Card> cards{mine};
    for (auto& [rank, seat] : seats_) {
      cards.push_back(decode_message<Card>(std::exchange(seat.note, {}).value_or(Bytes())));
    }
    tree.offer(encode(cards));
    for (auto& [rank, seat] : seats_) seat.say(encode_message(cards[CardTree::parent_of(rank)]));
    return cards;
  }

  void conclude(const CardTree& tree) override {
    hear_all(tree);
    for (auto& [rank, seat] : seats_) seat.note.reset();
    tell_all(encode_message(Empty()));
  }

  void abandon(const Failure& failure) override {
    if (guests_know_failure_) return;
    const std::string text = fmt::format("{}: {}", hello_.describe(), failure.what());
    tell_all(encode_message(Failure(failure.status(), text)));
  }

 private:
  struct Seat {
    Hello hello;
    FrameStream frames;
    Key session_key;
    std::optional<Bytes> note;  // What the guest has said in this round.

    void say(Bytes bytes) { frames.send(Frame(session_key, std::move(bytes))); }
  };

  // Waits for a moment, and hears the guests who are seated.
  void take_turn() {
    if (deadline_.exhausted([&] { return awaited(); })) fail(deadline_.timeout(awaited()));
    std::vector<pollfd> entries;
    for (const auto& [rank, seat] : seats_) entries.push_back(seat.frames.entry());
    wait(entries);
    auto entry = entries.begin();
    for (auto& [rank, seat] : seats_) {
      if ((entry++)->revents != 0) hear(seat);
    }
  }

  void wait() {
    std::vector<pollfd> entries;
    wait(entries);
  }

  void wait(std::vector<pollfd>& entries) {
    acceptor_.add_entries(entries);
    entries.push_back({listener_.get(), POLLIN, 0});
    deadline_.wait(entries);
    try {
      if (entries.back().revents != 0) acceptor_.admit(listener_, deadline_.time());
    } catch (const Failure& failure) {
      if (guests_know_failure_) throw;
      linger(with_need(failure));
    }
    visits_ = acceptor_.collect(deadline_.time());
  }

  std::optional<Seat> next_newcomer() {
    while (!visits_.empty()) {
      Incoming visit = std::move(visits_.back());
      visits_.pop_back();
      auto hello = visit.frame.verify(key_) ? read_hello(visit.frame.body) : std::nullopt;
      if (hello) return Seat{*hello, std::move(visit.frames), visit.frame.session_key(key_)};
      visit.reject();
      has_rejected_ = true;
    }
    return std::nullopt;
  }

  void admit(Seat newcomer) {
    const int rank = newcomer.hello.rank;
    // A guest whose connection was reset dials again, with the same hello.
    if (seats_.contains(rank) && seats_.at(rank).hello.nonce == newcomer.hello.nonce) {
      seats_.erase(rank);
    }
    std::optional<std::string> difference = find_difference(hello_, newcomer.hello);
    if (!difference && (rank == 0 || seats_.contains(rank))) {
      const Hello& other = rank == 0 ? hello_ : seats_.at(rank).hello;
      difference = fmt::format("two processes claim one rank: {} and {}", other.describe(),
                               newcomer.hello.describe());
    }
    if (difference) linger({TUTTI_MISMATCH, *difference}, &newcomer);
    newcomer.say(encode_message(Empty()));
    seats_.emplace(rank, std::move(newcomer));
  }

  // A process that comes again has gone on to its next init. It is dropped, and so dials again.
  [[noreturn]] void linger(const Failure& failure, Seat* odd_one = nullptr) {
    std::set<std::tuple<uint64_t, int, int>> told;
    std::set<int> ranks{0};
    int size = hello_.size;
    const auto tell = [&](Seat& seat) {
      if (!told.emplace(seat.hello.host, seat.hello.process, seat.hello.rank).second) return;
      seat.say(encode_message(failure));
      ranks.insert(seat.hello.rank);
      size = std::max(size, seat.hello.size);
    };
    guests_know_failure_ = true;
    for (auto& [rank, seat] : seats_) tell(seat);
    seats_.clear();
    if (odd_one != nullptr) {
      told.erase({odd_one->hello.host, odd_one->hello.process, odd_one->hello.rank});
      tell(*odd_one);
    }
    for (const double until = deadline_.time() + linger_seconds;; wait()) {
      while (std::optional<Seat> newcomer = next_newcomer()) tell(*newcomer);
      if (std::ssize(ranks) >= size || deadline_.time() >= until) throw Failure(failure);
    }
  }

  [[nodiscard]] Failure with_need(const Failure& shortage) const {
    return {shortage.status(),
            fmt::format("{} needs about {} more descriptors for the init of {} ranks: {}",
                        hello_.describe(), hello_.size - seats_.size() + spare_descriptors,
                        hello_.size, shortage.what())};
  }

  JobInfo verdict_for(Seat& seat, JobInfo job) const {
    if (seat.hello.host == hello_.host) return job;
    job.own_address = {};  // A gateway may have changed what rank 0 sees, so the guest looks.
    job.root_address = local_address(seat.frames.socket()).value_or(Address());
    return job;
  }

  void hear(Seat& seat) {
    seat.frames.flush();
    if (std::optional<Frame> frame = seat.frames.receive(Acceptor::max_frame_bytes)) {
      if (!frame->verify(seat.session_key)) throw Malformed();
      const auto head = decode<BootstrapMessage<Empty>>(frame->body);
      if (head.status == TUTTI_TIMEOUT) fail(InitDeadline::timeout(seat.hello.timeout, awaited()));
      if (head.status != TUTTI_OK) {
        fail({head.status, fmt::format("{}: {}", seat.hello.describe(), printable(head.failure))});
      }
      seat.note = std::move(frame->body);
    } else if (seat.frames.ended()) {
      fail({TUTTI_PEER_LOST, seat.hello.describe() + " left during init"});
    }
  }

  void hear_all(const CardTree& tree) {
    while (!std::ranges::all_of(seats_, [](const auto& entry) { return !!entry.second.note; })) {
      tree.check();
      take_turn();
    }
  }

  void tell_all(const Bytes& note) {
    for (auto& [rank, seat] : seats_) seat.say(note);
  }

  [[noreturn]] void fail(const Failure& failure) {
    guests_know_failure_ = true;
    tell_all(encode_message(failure));
    throw Failure(failure);
  }

  [[nodiscard]] std::string awaited() const {
    std::vector<std::string> names;
    size_t count = 0;
    for (int rank = 1; rank < hello_.size; ++rank) {
      const auto seat = seats_.find(rank);
      if (seat != seats_.end() && (listener_ || seat->second.note)) continue;
      if (++count > max_named_ranks) continue;
      names.push_back(listener_ ? fmt::format("rank {}", rank) : seat->second.hello.describe());
    }
    std::string text = fmt::format("{}", fmt::join(names, ", "));
    if (count > names.size()) text += fmt::format(" and {} more", count - names.size());
    if (!listener_) return text + ", which came but went silent";
    text += fmt::format(", which never came to {}", hello_.describe());
    return text + (has_rejected_ ? "; a caller with another secret or name was turned away" : "");
  }

  Descriptor listener_;  // Until all have come.
  Key key_;
  Hello hello_;
  InitDeadline& deadline_;
  Acceptor acceptor_;
  std::vector<Incoming> visits_;
  std::map<int, Seat> seats_;
  bool has_rejected_ = false;
  bool guests_know_failure_ = false;
};

}  // namespace

std::string Hello::describe() const {
  if (host_name.empty()) return fmt::format("rank {}", rank);
  return fmt::format("rank {} (host {}, pid {})", rank, printable(host_name), process);
}

std::unique_ptr<Bootstrap> make_root(Descriptor listener, Key key, Hello hello,
                                     InitDeadline& deadline) {
  return std::make_unique<Root>(std::move(listener), std::move(key), std::move(hello), deadline);
}

}  // namespace tutti
