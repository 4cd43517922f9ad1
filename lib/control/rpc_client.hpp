// Carries one rank's requests to its peers, on the service thread.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "lib/control/service.hpp"

namespace tutti {

// Beside as much as a request holds, the longest reply has a vote with an obituary and the card of
// an applicant for each of 1024 ranks. A frame takes memory only as its bytes come.
inline constexpr size_t max_reply_bytes = Acceptor::max_frame_bytes + size_t{1024} * (5 << 10);

struct RpcResult {
  enum class Kind {
    answered,
    gone,    // Its host says that it is not there, or it no longer counts as a member.
    silent,  // No answer came in time.
  };

  Kind kind = Kind::silent;
  std::string attempts;
  Reply reply;
  ByteStream socket;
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
  std::map<int, Address> proven_;  // The service thread's: where each peer last answered.
};

}  // namespace tutti
