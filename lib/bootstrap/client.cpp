// The side of the bootstrap protocol that every rank but 0 runs.
#include "lib/bootstrap/card.hpp"

namespace tutti {
namespace {

// How long the root may take to say which ranks are missing, or why a rank has left.
constexpr double answer_seconds = 2;
constexpr size_t max_card_bytes = 4 << 10;
constexpr size_t max_answer_bytes = 64 << 10;

class Client final : public Bootstrap {
 public:
  Client(RootAddress root, Key key, Hello hello, InitDeadline& deadline, double silence)
      : root_(std::move(root)),
        key_(std::move(key)),
        hello_(std::move(hello)),
        deadline_(deadline),
        silence_(silence) {}

  JobInfo gather() override {
    send_hello();
    deadline_.set_awaited("the other ranks; rank 0 knows which are missing");
    job_ = receive<JobInfo>();
    if (job_.own_address == Address()) {
      job_.own_address = local_address(dial_->frames().socket()).value_or(Address());
    }
    if (hello_.host != job_.root_host)
      job_.round_trip = shortest_round_trip(dial_->frames().socket());
    return job_;
  }

  std::vector<Card> exchange_cards(const Card& mine, CardTree& tree) override {
    send(encode_message(mine));
    auto parent = receive<Card>();
    prefer_proven_address(parent, job_);
    Bytes bytes = fetch_cards(tree, mine, parent);
    auto cards = decode<std::vector<Card>>(bytes);
    if (std::ssize(cards) != hello_.size) throw Malformed();
    tree.offer(std::move(bytes));
    return cards;
  }

  void barrier(const CardTree& tree) override {
    send(encode_message(Empty()));
    receive<Empty>(&tree);
  }

  void abort(const Failure& failure) override {
    if (dial_) send(encode_message(failure));
  }

 private:
  // The root may not be there yet, or may still be in an earlier init at the same address.
  void send_hello() {
    for (std::string attempts;; deadline_.retry("rank 0; tried " + attempts)) {
      Dial dial(root_.route, key_, encode(hello_), max_answer_bytes);
      const Dial::State state = finish(dial);
      if (state == Dial::State::answered) {
        decode_message<Empty>(dial.answer());
        dial_.emplace(std::move(dial));
        return;
      }
      if (state != Dial::State::pending || attempts.empty()) attempts = dial.attempts();
      if (state == Dial::State::rejected)
        attempts += "; all ranks need the same secret and name, and the same job id";
      if (state != Dial::State::pending && root_.was_listening) {
        throw Failure(TUTTI_PEER_LOST,
                      "rank 0 is not where its ticket says: it has left, or the ticket has "
                      "served an earlier init; tried " +
                          attempts);
      }
      check_store();
    }
  }

  Dial::State finish(Dial& dial) {
    for (double checked_at = deadline_.waited();; deadline_.pause(dial.entry())) {
      const Dial::State state = dial.advance(deadline_.waited());
      if (state != Dial::State::pending || deadline_.expired()) return state;
      if (deadline_.waited() < checked_at + answer_seconds) continue;
      checked_at = deadline_.waited();
      check_store();
    }
  }

  void check_store() const {
    if (root_.is_superseded && !deadline_.expired() && root_.is_superseded()) throw Superseded();
  }

  // The root sends nothing now but a failure, which `decode_message` throws.
  Bytes fetch_cards(const CardTree& tree, const Card& mine, const Card& parent) {
    Dial dial = tree.ask_parent(control_route_between(mine, parent), hello_.size * max_card_bytes);
    const double silent_at = deadline_.waited() + silence_;
    Dial::State state{};
    while ((state = dial.advance(deadline_.waited())) == Dial::State::pending) {
      if (const auto message = receive_within(0, &tree)) decode_message<Empty>(*message);
      if (!dial.connected() && (deadline_.waited() >= silent_at || deadline_.expired())) break;
      if (deadline_.expired()) receive<Empty>();
      std::array entries{dial.entry(), dial_->frames().entry()};
      deadline_.wait(entries);
    }
    if (state == Dial::State::answered) return dial.answer();
    // A parent that has gone may have left for a cause that the root is about to tell.
    if (const auto message = receive_within(state == Dial::State::pending ? 0 : answer_seconds)) {
      decode_message<Empty>(*message);
    }
    throw Failure(TUTTI_PEER_LOST, fmt::format("cannot reach {}; tried {}",
                                               describe_rank(tree.parent_of(hello_.rank), "",
                                                             parent.host_name, parent.process),
                                               dial.attempts()));
  }

  void send(Bytes message) {
    dial_->frames().send(Frame(dial_->session_key(), std::move(message)));
  }

  template <class Content>
  Content receive(const CardTree* tree = nullptr) {
    std::optional<Bytes> message = receive_within(hello_.timeout - deadline_.waited(), tree);
    if (message) return decode_message<Content>(*message);
    // Only the root knows which ranks are missing. It answers a timeout with a failure that names
    // them.
    const Failure timeout = deadline_.timeout("rank 0, which has stopped answering");
    send(encode_message(timeout));
    message = receive_within(answer_seconds);
    if (!message) throw Failure(timeout);
    return decode_message<Content>(*message);
  }

  std::optional<Bytes> receive_within(double seconds, const CardTree* tree = nullptr) {
    FrameStream& frames = dial_->frames();
    for (const double until = deadline_.waited() + seconds;; deadline_.wait(frames.entry())) {
      frames.flush();
      if (auto frame = frames.receive(max_answer_bytes)) {
        if (!frame->verify(dial_->session_key())) throw Malformed();
        return std::move(frame->body);
      }
      if (frames.error() == EBADMSG) {
        throw Failure(TUTTI_PEER_LOST,
                      "rank 0 is lost, in init: " + describe_damage(frames.socket().get()));
      }
      if (frames.ended()) {
        throw Failure(TUTTI_PEER_LOST,
                      fmt::format("rank 0 (at {}) left during init", dial_->address().text()));
      }
      if (tree != nullptr) tree->check();
      if (deadline_.waited() >= until) return std::nullopt;
    }
  }

  RootAddress root_;
  Key key_;
  Hello hello_;
  InitDeadline& deadline_;
  double silence_;
  JobInfo job_;
  std::optional<Dial> dial_;  // Set once the root has answered.
};

}  // namespace

std::unique_ptr<Bootstrap> make_client(RootAddress root, Key key, Hello hello,
                                       InitDeadline& deadline, double silence) {
  return std::make_unique<Client>(std::move(root), std::move(key), std::move(hello), deadline,
                                  silence);
}

}  // namespace tutti
