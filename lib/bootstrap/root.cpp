// Rank 0's side of the bootstrap protocol.
#include <fmt/format.h>

#include <set>

#include "lib/bootstrap/launchers/job_ids.hpp"
#include "lib/bootstrap/protocol.hpp"

namespace tutti {
namespace {

// For how long late clients are told of a failure. They would otherwise wait out their timeout.
constexpr double linger_seconds = 2;
constexpr size_t max_named_ranks = 8;
// For the root's listeners, its shared memory and the card tree.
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

// Only the first two fields of another version's Hello can be read.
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
    while (std::ssize(clients_) + 1 < hello_.size) {
      // Clients that have come seldom send now, and polling them all at each arrival would be
      // quadratic.
      deadline_.waited() >= polled_at_ + max_sleep_seconds / 2 ? poll_clients() : void(wait({}));
      while (std::optional<Peer> client = next_hello()) add(std::move(*client));
    }
    // The listener closes before any rank can finish, so no client of the next init finds it.
    listener_ = {};
    acceptor_.clear();

    JobInfo job{.id = random_number(), .root_host = hello_.host};
    for (auto& [rank, client] : clients_) {
      if (client.hello.host == hello_.host || !std::exchange(job.one_host, false)) continue;
      job.own_address = job.root_address = client.root_address();
    }
    for (auto& [rank, client] : clients_) {
      // A gateway may have changed the address that the root sees, so a remote client finds its
      // own.
      const JobInfo remote{job.id, job.root_host, false, {}, client.root_address()};
      client.send(encode_message(client.hello.host == hello_.host ? job : remote));
    }
    return job;
  }

  std::vector<Card> exchange_cards(const Card& mine, CardTree& tree) override {
    std::vector<Card> cards{mine};
    for (const Bytes& message : receive_all(tree)) cards.push_back(decode_message<Card>(message));
    tree.offer(encode(cards));
    for (auto& [rank, client] : clients_) client.send(encode_message(cards[tree.parent_of(rank)]));
    return cards;
  }

  void barrier(const CardTree& tree) override {
    receive_all(tree);
    send_all(encode_message(Empty()));
  }

  void abort(const Failure& failure) override {
    if (clients_know_failure_) return;
    send_all(encode_message(Failure(failure.status(), hello_.describe() + ": " + failure.what())));
  }

 private:
  // A client, as the root sees it.
  struct Peer : Incoming {
    Hello hello;
    std::optional<Bytes> message;  // What the client has sent in this round.

    [[nodiscard]] Address root_address() const {
      return local_address(frames.socket()).value_or(Address());
    }
  };

  // Sleeps for a moment, and receives from the clients that have come.
  void poll_clients() {
    if (deadline_.waited() >= polled_at_ + max_sleep_seconds / 2) {
      polled_at_ = deadline_.waited();
      deadline_.set_awaited(awaited());
    }
    if (deadline_.expired()) fail(deadline_.timeout(awaited()));
    std::vector<pollfd> entries;
    for (const auto& [rank, client] : clients_) entries.push_back(client.frames.entry());
    entries = wait(std::move(entries));
    auto entry = entries.begin();
    for (auto& [rank, client] : clients_) {
      if ((entry++)->revents != 0) receive(client);
    }
  }

  // Sleeps on the entries and the listener, and accepts connections. Returns the polled entries.
  std::vector<pollfd> wait(std::vector<pollfd> entries) {
    acceptor_.add_entries(entries);
    entries.push_back({listener_.get(), POLLIN, 0});
    deadline_.wait(entries);
    try {
      if (entries.back().revents != 0) acceptor_.accept(listener_, deadline_.waited());
    } catch (const Failure& shortage) {
      if (clients_know_failure_) throw;
      linger({shortage.status(),
              fmt::format("{} needs about {} more descriptors for the init of {} ranks: {}",
                          hello_.describe(), hello_.size - clients_.size() + spare_descriptors,
                          hello_.size, shortage.what())});
    }
    incoming_ = acceptor_.collect(deadline_.waited());
    return entries;
  }

  std::optional<Peer> next_hello() {
    while (!incoming_.empty()) {
      Incoming incoming = std::move(incoming_.back());
      incoming_.pop_back();
      auto hello = incoming.authenticate(key_) ? read_hello(incoming.frame.body) : std::nullopt;
      if (hello && !are_of_different_jobs(hello_.job_ids, hello->job_ids)) {
        return Peer{std::move(incoming), *hello};
      }
      incoming.reject();
      has_rejected_ = true;
    }
    return std::nullopt;
  }

  void add(Peer client) {
    const int rank = client.hello.rank;
    // A client whose connection was reset dials again, with the same Hello.
    if (clients_.contains(rank) && clients_.at(rank).hello.nonce == client.hello.nonce)
      clients_.erase(rank);
    std::optional<std::string> difference = find_difference(hello_, client.hello);
    if (!difference && (rank == 0 || clients_.contains(rank))) {
      const Hello& other = rank == 0 ? hello_ : clients_.at(rank).hello;
      difference = fmt::format("two processes claim one rank: {} and {}", other.describe(),
                               client.hello.describe());
    }
    if (difference) linger({TUTTI_MISMATCH, *difference}, &client);
    client.send(encode_message(Empty()));
    clients_.emplace(rank, std::move(client));
  }

  // Fails round 1, and stays to tell the clients that have yet to come. A process that comes a
  // second time has gone on to its next init, so it is dropped, and dials again.
  [[noreturn]] void linger(const Failure& failure, Peer* cause = nullptr) {
    std::set<std::tuple<uint64_t, int, int>> told;
    std::set<int> ranks{0};
    int size = hello_.size;
    const auto tell = [&](Peer& client) {
      const Hello& hello = client.hello;
      if (!told.emplace(hello.host, hello.process, hello.rank).second && &client != cause) return;
      client.send(encode_message(failure));
      ranks.insert(hello.rank);
      size = std::max(size, hello.size);
    };
    clients_know_failure_ = true;
    for (auto& [rank, client] : std::exchange(clients_, {})) tell(client);
    if (cause != nullptr) tell(*cause);
    for (const double until = deadline_.waited() + linger_seconds;; wait({})) {
      while (std::optional<Peer> client = next_hello()) tell(*client);
      if (std::ssize(ranks) >= size || deadline_.waited() >= until) throw Failure(failure);
    }
  }

  void receive(Peer& client) {
    client.frames.flush();
    if (std::optional<Frame> frame = client.frames.receive(Acceptor::max_frame_bytes)) {
      if (!frame->verify(client.session_key)) throw Malformed();
      const auto head = decode<BootstrapMessage<Empty>>(frame->body);
      if (head.status == TUTTI_TIMEOUT) fail(deadline_.timeout(awaited(), client.hello.timeout));
      if (head.status != TUTTI_OK)
        fail({head.status, client.hello.describe() + ": " + printable(head.failure)});
      client.message = std::move(frame->body);
    } else if (client.frames.error() == EBADMSG) {
      fail({TUTTI_PEER_LOST, client.hello.describe() + " is lost, in init: " +
                                 describe_damage(client.frames.socket().get())});
    } else if (client.frames.ended()) {
      fail({TUTTI_PEER_LOST, client.hello.describe() + " left during init"});
    }
  }

  // One message from each client, in the order of their ranks.
  std::vector<Bytes> receive_all(const CardTree& tree) {
    while (!std::ranges::all_of(clients_, [](const auto& its) { return !!its.second.message; })) {
      tree.check();
      poll_clients();
    }
    std::vector<Bytes> messages;
    for (auto& [rank, client] : clients_) messages.push_back(*std::exchange(client.message, {}));
    return messages;
  }

  void send_all(const Bytes& message) {
    for (auto& [rank, client] : clients_) client.send(message);
  }

  [[noreturn]] void fail(const Failure& failure) {
    clients_know_failure_ = true;
    send_all(encode_message(failure));
    throw Failure(failure);
  }

  [[nodiscard]] std::string awaited() const {
    std::vector<std::string> names;
    size_t count = 0;
    for (int rank = 1; rank < hello_.size; ++rank) {
      const auto client = clients_.find(rank);
      if (client != clients_.end() && (listener_ || client->second.message)) continue;
      if (++count > max_named_ranks) continue;
      names.push_back(listener_ ? fmt::format("rank {}", rank) : client->second.hello.describe());
    }
    std::string text = fmt::format("{}", fmt::join(names, ", "));
    if (count > names.size()) text += fmt::format(" and {} more", count - names.size());
    if (!listener_) return text + ", which came but went silent";
    text += fmt::format(", which never came to {}", hello_.describe());
    if (!has_rejected_ && !acceptor_.has_refused()) return text;
    return text +
           "; a caller with another secret or name was turned away, or one with another job id or "
           "an older tutti";
  }

  Descriptor listener_;  // Open only in round 1.
  Key key_;
  Hello hello_;
  InitDeadline& deadline_;
  Acceptor acceptor_{[this] { return std::vector{key_}; }};
  std::vector<Incoming> incoming_;
  std::map<int, Peer> clients_;
  double polled_at_ = -forever;
  bool has_rejected_ = false;
  bool clients_know_failure_ = false;
};

}  // namespace

std::unique_ptr<Bootstrap> make_root(Descriptor listener, Key key, Hello hello,
                                     InitDeadline& deadline) {
  return std::make_unique<Root>(std::move(listener), std::move(key), std::move(hello), deadline);
}

}  // namespace tutti
