// A meeting as the ranks other than 0 see it.
#include "lib/os/log.hpp"
#include "lib/bootstrap/card.hpp"

namespace tutti {
namespace {

// How long rank 0 may take to say who is missing.
constexpr double answer_seconds = 2;
constexpr size_t max_card_bytes = 4 << 10;
constexpr size_t max_note_bytes = 64 << 10;

class Guest final : public Meeting {
 public:
  Guest(Venue venue, Key key, Hello hello, Patience& patience)
      : venue_(std::move(venue)),
        key_(std::move(key)),
        hello_(std::move(hello)),
        patience_(patience) {}

  Verdict gather() override {
    arrive();
    verdict_ = hear<Verdict>();
    if (verdict_.own_address == Address()) {
      verdict_.own_address = local_address(dial_->channel().socket()).value_or(Address());
    }
    return verdict_;
  }

  std::vector<Card> exchange(const Card& mine, Relay& relay) override {
    say(note_of(mine));
    auto parent = hear<Card>();
    prefer_proven_address(parent, verdict_);
    Bytes bytes = fetch(relay, mine, parent);
    auto cards = decode<std::vector<Card>>(bytes);
    if (std::ssize(cards) != hello_.size) throw Malformed();
    relay.offer(std::move(bytes));
    return cards;
  }

  void conclude(const Relay& relay) override {
    say(note_of(Nothing()));
    hear<Nothing>([&] { relay.check(); });
  }

  void abandon(const Failure& failure) override {
    if (dial_) say(note_of(failure));
  }

 private:
  // Rank 0 may not be there yet, or may still be in an earlier meeting at the same address.
  void arrive() {
    std::string attempts;
    const auto awaited = [&] { return "rank 0; tried " + attempts; };
    for (; !patience_.exhausted(awaited); patience_.pause()) {
      Dial dial(venue_.route, key_, encode(hello_), max_note_bytes);
      const Dial::State state = pursue(dial);
      if (state == Dial::State::answered) {
        read_note<Nothing>(dial.answer());
        dial_ = std::make_unique<Dial>(std::move(dial));
        return;
      }
      if (state != Dial::State::pending || attempts.empty()) attempts = dial.attempts();
      if (state == Dial::State::rejected) attempts += "; all ranks need the same secret and name";
      if (state != Dial::State::pending && venue_.opened_first) throw ticket_is_void(attempts);
      heed_noticeboard();
    }
    throw patience_.timeout(awaited());
  }

  Dial::State pursue(Dial& dial) {
    for (double heeded_at = patience_.time();; patience_.pause(dial.entry())) {
      const Dial::State state = dial.advance(patience_.time());
      if (state != Dial::State::pending || patience_.exhausted()) return state;
      if (patience_.time() < heeded_at + answer_seconds) continue;
      heeded_at = patience_.time();
      heed_noticeboard();
    }
  }

  void heed_noticeboard() const {
    if (venue_.superseded && !patience_.exhausted() && venue_.superseded()) throw Superseded();
  }

  // A parent that has gone may have left for a cause that rank 0 is about to tell.
  Bytes fetch(const Relay& relay, const Card& mine, const Card& parent) {
    Dial dial = relay.ask_parent(control_route_between(mine, parent), hello_.size * max_card_bytes);
    const double silent_at = patience_.time() + patience_.silence();
    Dial::State state{};
    while ((state = dial.advance(patience_.time())) == Dial::State::pending) {
      if (const std::optional<Bytes> note = listen([] { return true; })) read_note<Nothing>(*note);
      relay.check();
      if (!dial.connected() && (patience_.time() >= silent_at || patience_.exhausted())) break;
      if (patience_.exhausted()) hear<Nothing>();
      std::array entries{dial.entry(), dial_->channel().entry()};
      patience_.wait(entries);
    }
    if (state == Dial::State::answered) return dial.answer();
    const double until = patience_.time() + (state == Dial::State::pending ? 0 : answer_seconds);
    if (const auto note = listen([&] { return patience_.time() >= until; })) {
      read_note<Nothing>(*note);
    }
    const Hello its{.rank = Relay::parent_of(hello_.rank),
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

  void say(Bytes note) { dial_->channel().send(Frame(dial_->session_key(), std::move(note))); }

  template <class Content>
  Content hear(const std::function<void()>& meanwhile = [] {}) {
    std::optional<Bytes> note = listen([&] {
      meanwhile();
      return patience_.exhausted([] { return "the other ranks; rank 0 knows which are missing"; });
    });
    if (!note) {
      // Only rank 0 knows who is missing. It answers a timeout with a failure that names them.
      const Failure timeout = patience_.timeout("rank 0, which has stopped answering");
      say(note_of(timeout));
      const double until = patience_.time() + answer_seconds;
      note = listen([&] { return patience_.time() >= until; });
      if (!note) throw Failure(timeout);
    }
    return read_note<Content>(*note);
  }

  std::optional<Bytes> listen(const std::function<bool()>& over) {
    Channel& channel = dial_->channel();
    for (;; patience_.wait(channel.entry())) {
      channel.flush();
      if (auto frame = channel.receive(max_note_bytes)) {
        if (!frame->sealed_with(dial_->session_key())) throw Malformed();
        return std::move(frame->body);
      }
      if (channel.ended()) {
        throw Failure(TUTTI_PEER_LOST,
                      fmt::format("rank 0 (at {}) left during init", dial_->address().text()));
      }
      if (over()) return std::nullopt;
    }
  }

  Venue venue_;
  Key key_;
  Hello hello_;
  Patience& patience_;
  Verdict verdict_;
  std::unique_ptr<Dial> dial_;  // Once rank 0 has answered.
};

}  // namespace

std::unique_ptr<Meeting> attend_meeting(Venue venue, Key key, Hello hello, Patience& patience) {
  return std::make_unique<Guest>(std::move(venue), std::move(key), std::move(hello), patience);
}

}  // namespace tutti
