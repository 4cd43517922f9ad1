// Sends one rank's requests to its peers, on the service thread.
#pragma once

#include "lib/control/service.hpp"

namespace tutti {

// The longest reply is a request's worth, and a PaxosReply with a death record and a candidate's
// card for each rank. A frame takes memory only as its bytes come.
inline constexpr size_t max_reply_bytes =
    Acceptor::max_frame_bytes + size_t{max_surviving_ranks} * (5 << 10);

struct RpcResult {
  enum class Kind {
    answered,
    gone,    // The peer's host refuses connections, or the peer is no longer a member.
    silent,  // No answer came in time.
  };

  Kind kind = Kind::silent;
  std::string attempts;  // Unless answered: what happened at each address.
  Reply reply;
  ByteStream socket;

  [[nodiscard]] bool is_answered() const { return kind == Kind::answered; }
  [[nodiscard]] bool is_gone() const { return kind == Kind::gone; }
  [[nodiscard]] bool is_silent() const { return kind == Kind::silent; }
};

class RpcClient {
 public:
  using Callback = std::function<void(RpcResult)>;

  RpcClient(Service& service, const Handler& handler) : service_(service), handler_(handler) {}

  // Fills in who the request is from. `then` runs on the service thread, within `timeout` seconds.
  void send(int peer, Request request, double timeout, Callback then);

 private:
  class Rpc;

  Service& service_;
  const Handler& handler_;
  std::map<int, Address> proven_;  // Where each peer last answered. Only for the service thread.
};

}  // namespace tutti
