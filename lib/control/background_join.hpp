// Runs a module's TransportLink::join on a thread of its own. A join may block for seconds, as
// ibv_modify_qp does on RoCE, and the service thread must keep answering its peers.
#pragma once

#include <future>
#include <tutti/transport.hpp>

#include "lib/os/descriptor.hpp"
#include "lib/os/thread.hpp"

namespace tutti {

class BackgroundJoin {
 public:
  BackgroundJoin(std::unique_ptr<TransportLink> link, std::string peer_address)
      : shared_(std::make_shared<Shared>()), result_(shared_->call.get_future()) {
    shared_->link = std::move(link);
    thread_ = start_thread("tutti-join", {}, [shared = shared_, address = std::move(peer_address)] {
      shared->call(*shared->link, address);
      shared->doorbell.ring();
    });
  }
  BackgroundJoin(const BackgroundJoin&) = delete;
  // A join that is still under way is left to end by itself, and its thread destroys the link.
  ~BackgroundJoin() {
    if (thread_.joinable()) thread_.detach();
  }

  // Fires once `is_over`.
  [[nodiscard]] pollfd entry() const { return shared_->doorbell.entry(); }
  [[nodiscard]] bool is_over() const {
    return result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  // Gives the link back, and returns or throws what its join did.
  bool finish(std::unique_ptr<TransportLink>& link) {
    thread_.join();
    link = std::move(shared_->link);
    return result_.get();
  }

 private:
  struct Shared {
    std::unique_ptr<TransportLink> link;
    std::packaged_task<bool(TransportLink&, std::string_view)> call{&TransportLink::join};
    Doorbell doorbell;
  };

  std::shared_ptr<Shared> shared_;
  std::future<bool> result_;
  std::thread thread_;
};

}  // namespace tutti
