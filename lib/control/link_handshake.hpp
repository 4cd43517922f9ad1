// The task that turns a link's connections into a Link. It tries the modules that both ranks can
// use, in order, and then the built-in transport that suits the connections.
#pragma once

#include "lib/control/connector.hpp"
#include "lib/control/module_handshake.hpp"

namespace tutti {

class LinkHandshake final : public Task {
 public:
  LinkHandshake(Connector& connector, Traffic traffic, ReadyLink ready);

  [[nodiscard]] pollfd entry() const override;
  // While the kernel refuses descriptors in flight, one handshake tries for all in each tick.
  [[nodiscard]] bool wants_tick(double time) const override {
    return !was_refused_ || connector_.refused_at_ != time;
  }
  bool advance(double time) override;

 private:
  bool try_transports(double time);
  std::unique_ptr<TransportLink> connect();
  [[nodiscard]] bool is_window_in_process() const;
  void fall_back(const std::string& problem);
  void record_path();

  Connector& connector_;
  Context& context_;
  const Traffic traffic_;
  ReadyLink ready_;
  const bool is_over_tcp_;
  const int depth_;
  std::vector<int> sockets_;
  std::vector<TlsSession*> sessions_;  // Empty if the data are not to be encrypted.
  std::vector<std::string> untried_;   // The first one is being tried.
  size_t modules_left_ = 0;
  std::string fallback_;
  Shortage shortage_;
  bool lacks_descriptors_ = false;
  bool was_refused_ = false;
  // These come after `ready_`, so that a link is destroyed before its sockets close.
  std::optional<ModuleHandshake> module_;
  std::unique_ptr<TransportLink> link_;
};

}  // namespace tutti
