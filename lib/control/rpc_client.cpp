#include "lib/control/rpc_client.hpp"

#include "lib/os/invariant.hpp"

namespace tutti {

class RpcClient::Rpc final : public Task {
 public:
  Rpc(RpcClient& client, Request request, double timeout, Callback then)
      : client_(client), request_(std::move(request)), timeout_(timeout), then_(std::move(then)) {}

  [[nodiscard]] pollfd entry() const override { return dial_->entry(); }

  bool advance(double time) override {
    if (!dial_) {
      start();
      deadline_ = time + timeout_;
      last_try_ = time + 0.9 * timeout_;
    }
    Dial::State state{};
    try {
      state = advance_dial(time);
    } catch (const SystemFailure& failure) {
      if (!shortage_.should_retry(failure, time, client_.handler_.shortage_timeout(failure))) throw;
      return false;
    }
    if (state == Dial::State::pending && time < deadline_) return false;
    if (state == Dial::State::answered) {
      if (request_.connection == 0) client_.proven_[request_.to] = dial_->address();
      then_({RpcResult::Kind::answered, "", decode<Reply>(dial_->answer()),
             std::move(dial_->frames().stream())});
    } else {
      const bool silent = state == Dial::State::pending;
      then_({silent ? RpcResult::Kind::silent : RpcResult::Kind::gone, dial_->attempts()});
    }
    return true;
  }

 private:
  Dial::State advance_dial(double time) {
    Dial::State state = dial_->advance(time);
    // The time for which this process could not dial is not the peer's silence.
    const double lost = shortage_.end(time);
    last_try_ += lost;
    deadline_ += lost;
    // Retries grow far apart, TCP's too, so a network that has come back may not have been tried.
    if (state == Dial::State::pending && time >= last_try_ && time < deadline_) {
      last_try_ = forever;
      start();
      state = dial_->advance(time);
    }
    return state;
  }

  void start() {
    Bytes bytes = encode(request_);
    invariant(bytes.size() <= Acceptor::max_frame_bytes, "a request fits in a frame");
    Route way = route();
    if (needs_no_socket(way)) {
      way.addresses.resize(1);
      way.in_process = [&service = client_.service_] { return service.connect_in_process(); };
    }
    dial_.emplace(std::move(way), client_.handler_.roster().key, std::move(bytes), max_reply_bytes);
  }

  // Within a process, only a link of another transport than shm needs a socket.
  [[nodiscard]] bool needs_no_socket(const Route& way) const {
    const Roster& roster = client_.handler_.roster();

    return !way.addresses.empty() && way.addresses.front().family == Address::Family::local &&
           client_.service_.serves(roster.card(request_.to)) &&
           (request_.purpose != Purpose::link || roster.transports_to(request_.to).prefers_shm());
  }

  [[nodiscard]] Route route() const {
    const Roster& roster = client_.handler_.roster();
    if (request_.purpose == Purpose::link)
      return roster.link_route(request_.to, request_.connection);
    Route route = roster.control_route(request_.to);
    const auto known = client_.proven_.find(request_.to);
    if (known == client_.proven_.end()) return route;
    const auto address = std::ranges::find(route.addresses, known->second);
    route.proven = address != route.addresses.end();
    if (route.proven) std::rotate(route.addresses.begin(), address, std::next(address));
    return route;
  }

  RpcClient& client_;
  Request request_;
  double timeout_;
  Callback then_;
  std::optional<Dial> dial_;
  Shortage shortage_;
  double last_try_ = 0;
  double deadline_ = 0;
};

void RpcClient::send(int peer, Request request, double timeout, Callback then) {
  request.communicator = handler_.roster().id;
  request.from = handler_.roster().rank;
  request.to = peer;
  request.sender = handler_.sender();
  request.nonce = random_number();
  service_.post(handler_,
                std::make_unique<Rpc>(*this, std::move(request), timeout, std::move(then)));
}

}  // namespace tutti
