// Each rank sends the id's server one request, which holds a ticket if the rank is rank 0. The
// server acknowledges it at once, and sends the first ticket as soon as it has one.
#include "lib/bootstrap/unique_id.hpp"

#include "lib/bootstrap/bootstrap.hpp"
#include "lib/bootstrap/ticket.hpp"
#include "lib/control/acceptor.hpp"

namespace tutti {
namespace {

// An id is this mark and then a ticket, which leads to the server.
constexpr std::string_view id_mark = "+";

Key key_of_id(const std::string& secret) { return derive_key({secret, "unique id"}); }

struct IdRequest {
  uint64_t nonce = 0;  // Makes each request's session key differ.
  std::string ticket;

  auto fields() { return std::tie(nonce, ticket); }
};

class IdServer {
 public:
  IdServer(Descriptor listener, Key key) : listener_(std::move(listener)), key_(std::move(key)) {}

  // Returns when rank 0 has closed its connection, as it does when its init ends.
  void run() {
    while (!root_ || !root_->frames.ended()) {
      sleep();
      for (Incoming& incoming : acceptor_.collect(now())) take(std::move(incoming));
      if (root_) advance(*root_);
      std::erase_if(clients_, [](Incoming& client) { return !advance(client); });
    }
  }

 private:
  // Returns whether the connection is still open. A rank sends nothing after its request.
  static bool advance(Incoming& rank) {
    rank.frames.flush();
    rank.frames.receive(0);
    return !rank.frames.ended();
  }

  void sleep() {
    std::vector<pollfd> entries{{listener_.get(), POLLIN, 0}};
    acceptor_.add_entries(entries);
    if (root_) entries.push_back(root_->frames.entry());
    for (const Incoming& client : clients_) entries.push_back(client.frames.entry());
    poll_for(entries, acceptor_.empty() ? forever : max_sleep_seconds);
    try {
      if (entries.front().revents != 0) acceptor_.accept(listener_, now());
    } catch (const Failure&) {
      // The connection stays in the backlog. Those that wait make room for it by dialling again.
      clients_.clear();
      poll_for({}, max_sleep_seconds);
    }
  }

  void take(Incoming rank) try {
    if (!rank.authenticate(key_)) return rank.reject();
    const std::string offered = decode<IdRequest>(rank.frame.body).ticket;
    rank.send({});
    // Rank 0 dials again with the same ticket if its connection was reset.
    if (!offered.empty() && (!root_ || offered == ticket_)) {
      ticket_ = offered;
      rank.send(encode(ticket_));
      root_.emplace(std::move(rank));
      for (Incoming& client : clients_) client.send(encode(ticket_));
      return;
    }
    if (root_) rank.send(encode(ticket_));
    clients_.push_back(std::move(rank));
  } catch (const Malformed&) {
    rank.reject();
  }

  Descriptor listener_;
  Key key_;
  Acceptor acceptor_{[this] { return std::vector{key_}; }};
  std::string ticket_;
  std::optional<Incoming> root_;
  std::list<Incoming> clients_;
};

// Returns once the server has acknowledged the request.
Dial dial_server(const RootAddress& server, const IdRequest& request, InitDeadline& deadline) {
  Dial dial(server.route, key_of_id(server.secret), encode(request), 2 * TUTTI_TICKET_SIZE);
  deadline.set_awaited("the process that made the unique id");
  for (;; deadline.pause(dial.entry())) {
    const Dial::State state = dial.advance(deadline.waited());
    if (state == Dial::State::answered) return dial;
    if (state != Dial::State::pending) {
      throw Failure(TUTTI_PEER_LOST,
                    "the unique id leads nowhere: it has served an init, or the process that made "
                    "it has ended; tried " +
                        dial.attempts());
    }
    if (deadline.expired())
      throw deadline.timeout("the process that made the unique id; tried " + dial.attempts());
  }
}

// Empty if the server has closed the connection.
std::optional<std::string> await_ticket(Dial& dial, InitDeadline& deadline) {
  constexpr const char* awaited = "rank 0, which has not called init with this unique id";
  deadline.set_awaited(awaited);
  for (FrameStream& frames = dial.frames();; deadline.wait(frames.entry())) {
    if (const std::optional<Frame> frame = frames.receive(2 * TUTTI_TICKET_SIZE)) {
      if (!frame->verify(dial.session_key())) throw Malformed();
      return decode<std::string>(frame->body);
    }
    if (frames.ended()) return std::nullopt;
    if (deadline.expired()) throw deadline.timeout(awaited);
  }
}

}  // namespace

bool is_unique_id(std::string_view ticket) { return ticket.starts_with(id_mark); }

std::string create_unique_id(const Settings& settings) {
  Ticket ticket =
      open_ticket(settings, Host::survey(), false, TUTTI_UNIQUE_ID_SIZE - id_mark.size());
  const auto server =
      std::make_shared<IdServer>(std::move(ticket.root.listener), key_of_id(ticket.root.secret));
  start_thread("tutti-id", settings.cpus, [server, verbosity = settings.verbosity] {
    try {
      server->run();
    } catch (const std::exception& error) {
      log(verbosity, TUTTI_LOG_ERROR, fmt::format("a unique id is lost: {}", error.what()));
    }
  }).detach();
  return std::string(id_mark) + ticket.text;
}

RootAddress find_root_by_unique_id(Init& init) {
  const RootAddress server = read_ticket(init.launch.ticket.substr(id_mark.size()), init.host);
  Ticket own;
  if (init.launch.rank == 0) own = open_ticket(init.settings, init.host, init.launch.size == 1);
  for (;; init.deadline.retry("the process that made the unique id")) {
    Dial dial = dial_server(server, {random_number(), own.text}, init.deadline);
    const std::optional<std::string> ticket = await_ticket(dial, init.deadline);
    if (!ticket) continue;
    if (*ticket != own.text) return read_ticket(*ticket, init.host);
    own.root.to_id_server.emplace(std::move(dial));
    return std::move(own.root);
  }
}

}  // namespace tutti
