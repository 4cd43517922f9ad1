// A meeting as the ranks other than 0 see it.
#include "lib/bootstrap/card.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

// How long rank 0 may take to say who is missing.
constexpr double answer_seconds = 2;
constexpr size_t max_card_bytes = 4 << 10;
constexpr size_t max_note_bytes = 64 << 10;

class Client final : public Bootstrap {
 public:
  Client(RootAddress root, Key key, Hello hello, InitDeadline& deadline)
      : root_(std::move(root)),
        key_(std::move(key)),
        hello_(std::move(hello)),
        deadline_(deadline) {}

  JobInfo gather() override {
    arrive();
    job_ = hear<JobInfo>();
    if (job_.own_address == Address()) {
      job_.own_address = local_address(dial_->frames().socket()).value_or(Address());
    }
    return job_;
  }

  std::vector<Card> exchange(const Card& mine, CardTree& tree) override {
    say(encode_message(mine));
    auto parent = hear<Card>();
    prefer_proven_address(parent, job_);
    Bytes bytes = fetch(tree, mine, parent);
    auto cards = decode<std::vector<Card>>(bytes);
    if (std::ssize(cards) != hello_.size) throw Malformed();
    tree.offer(std::move(bytes));
    return cards;
  }

  void conclude(const CardTree& tree) override {
    say(encode_message(Empty()));
    hear<Empty>([&] { tree.check(); });
  }

  void abandon(const Failure& failure) override {
    if (dial_) say(encode_message(failure));
  }

 private:
  // Rank 0 may not be there yet, or may still be in an earlier meeting at the same address.
  void arrive() {
    std::string attempts;
    const auto awaited = [&] { return "rank 0; tried " + attempts; };
    for (; !deadline_.exhausted(awaited); deadline_.pause()) {
      Dial dial(root_.route, key_, encode(hello_), max_note_bytes);
      const Dial::State state = pursue(dial);
      if (state == Dial::State::answered) {
        decode_message<Empty>(dial.answer());
        dial_ = std::make_unique<Dial>(std::move(dial));
        return;
      }
      if (state != Dial::State::pending || attempts.empty()) attempts = dial.attempts();
      if (state == Dial::State::rejected) attempts += "; all ranks need the same secret and name";
      if (state != Dial::State::pending && root_.opened_first) throw ticket_is_void(attempts);
      heed_noticeboard();
    }
    throw deadline_.timeout(awaited());
  }

  Dial::State pursue(Dial& dial) {
    for (double heeded_at = deadline_.time();; deadline_.pause(dial.entry())) {
      const Dial::State state = dial.advance(deadline_.time());
      if (state != Dial::State::pending || deadline_.exhausted()) return state;
      if (deadline_.time() < heeded_at + answer_seconds) continue;
      heeded_at = deadline_.time();
      heed_noticeboard();
    }
  }

  void heed_noticeboard() const {
    if (root_.superseded && !deadline_.exhausted() && root_.superseded()) throw Superseded();
  }

  // A parent that has gone may have left for a cause that rank 0 is about to tell.
  Bytes fetch(const CardTree& tree, const Card& mine, const Card& parent) {
    Dial dial = tree.ask_parent(control_route_between(mine, parent), hello_.size * max_card_bytes);
    const double silent_at = deadline_.time() + deadline_.silence();
    Dial::State state{};
    while ((state = dial.advance(deadline_.time())) == Dial::State::pending) {
      if (const std::optional<Bytes> note = listen([] { return true; }))
        decode_message<Empty>(*note);
      tree.check();
      if (!dial.connected() && (deadline_.time() >= silent_at || deadline_.exhausted())) break;
      if (deadline_.exhausted()) hear<Empty>();
      std::array entries{dial.entry(), dial_->frames().entry()};
      deadline_.wait(entries);
    }
    if (state == Dial::State::answered) return dial.answer();
    const double until = deadline_.time() + (state == Dial::State::pending ? 0 : answer_seconds);
    if (const auto note = listen([&] { return deadline_.time() >= until; })) {
      decode_message<Empty>(*note);
    }
    const Hello its{.rank = CardTree::parent_of(hello_.rank),
                    .host_name = parent.host_name,
                    .process = parent.process};
    throw Failure(TUTTI_PEER_LOST,
                  fmt::format("cannot reach {}; tried {}", its.describe(), dial.attempts()));
  }

  static Failure ticket_is_void(const std::string& attempts) {
    return {TUTTI_PEER_LOST,
            "rank 0 is not where its ticket says: it has left, or the ticket (in a store, the "
            "name) has served an earlier init; tried " +
                attempts};
  }

  void say(Bytes note) { dial_->frames().send(Frame(dial_->session_key(), std::move(note))); }

  template <class Content>
  Content hear(const std::function<void()>& meanwhile = [] {}) {
    std::optional<Bytes> note = listen([&] {
      meanwhile();
      return deadline_.exhausted([] { return "the other ranks; rank 0 knows which are missing"; });
    });
    if (!note) {
      // Only rank 0 knows who is missing. It answers a timeout with a failure that names them.
      const Failure timeout = deadline_.timeout("rank 0, which has stopped answering");
      say(encode_message(timeout));
      const double until = deadline_.time() + answer_seconds;
      note = listen([&] { return deadline_.time() >= until; });
      if (!note) throw Failure(timeout);
    }
    return decode_message<Content>(*note);
  }

  std::optional<Bytes> listen(const std::function<bool()>& over) {
    FrameStream& frames = dial_->frames();
    for (;; deadline_.wait(frames.entry())) {
      frames.flush();
      if (auto frame = frames.receive(max_note_bytes)) {
        if (!frame->verify(dial_->session_key())) throw Malformed();
        return std::move(frame->body);
      }
      if (frames.ended()) {
        throw Failure(TUTTI_PEER_LOST,
                      fmt::format("rank 0 (at {}) left during init", dial_->address().text()));
      }
      if (over()) return std::nullopt;
    }
  }

  RootAddress root_;
  Key key_;
  Hello hello_;
  InitDeadline& deadline_;
  JobInfo job_;
  std::unique_ptr<Dial> dial_;  // Once rank 0 has answered.
};

}  // namespace

std::unique_ptr<Bootstrap> make_client(RootAddress root, Key key, Hello hello,
                                       InitDeadline& deadline) {
  return std::make_unique<Client>(std::move(root), std::move(key), std::move(hello), deadline);
}

}  // namespace tutti
