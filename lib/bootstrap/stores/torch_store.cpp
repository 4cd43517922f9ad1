// torchrun's TCPStore as a noticeboard. A request is a byte for its kind and then its arguments, of
// which a text is a 64-bit length and its bytes.
#include <cerrno>
#include <cstring>

#include "lib/bootstrap/root_address.hpp"
#include "lib/bootstrap/stores/blocking_socket.hpp"
#include "lib/bootstrap/stores/store.hpp"

namespace tutti {
namespace {

enum class Query : uint8_t { validate = 0, set = 1, get = 3, check = 5 };
constexpr uint32_t password = 0x3c85f7ce;
constexpr double connect_seconds = 3;

std::string raw(const auto& value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }
std::string sized(const std::string& text) { return raw(uint64_t{text.size()}) + text; }

Descriptor connect_to(const Address& address, InitDeadline& deadline) {
  Descriptor socket = start_connecting(address);
  if (!socket && (errno == EMFILE || errno == ENFILE)) throw system_failure("open a socket");
  pollfd entry{socket.get(), POLLOUT, 0};
  const double until = deadline.time() + connect_seconds;
  while (socket && entry.revents == 0 && deadline.time() < until) {
    deadline.wait(std::span(&entry, 1));
  }
  return entry.revents == POLLOUT ? std::move(socket) : Descriptor();
}

class TorchStore final : public KeyValueStore {
 public:
  TorchStore(HostAndPort address, std::string run)
      : address_(std::move(address)), prefix_(std::move(run) + "/") {}

  void post(const std::string& key, const std::string& ticket, InitDeadline& deadline) override {
    const BlockingSocket store = converse(deadline);
    store.say(raw(Query::set) + sized(prefix_ + key) + sized(ticket));
    if (!holds(store, key)) throw misunderstanding(store);
  }

  std::string await(const std::string& key, InitDeadline& deadline) override {
    const BlockingSocket store = converse(deadline);
    for (; !holds(store, key); deadline.pause()) {
      if (deadline.exhausted()) throw deadline.timeout("rank 0, which has not called init");
    }
    store.say(raw(Query::get) + sized(prefix_ + key));
    uint64_t size = 0;
    std::memcpy(&size, store.hear(sizeof size).data(), sizeof size);
    if (size >= TUTTI_TICKET_SIZE) throw misunderstanding(store);
    return store.hear(size);
  }

  // The store outlives workers that torchrun restarts, and the hosts count restarts differently.
  [[nodiscard]] bool keeps_old_tickets() const override { return true; }

 private:
  BlockingSocket converse(InitDeadline& deadline) {
    BlockingSocket store{
        socket_, fmt::format("torchrun's store at {}:{}", address_.host, address_.port), deadline};
    if (socket_) return store;
    const std::vector<Address> addresses = resolve(address_, Host::survey(), deadline);
    for (size_t attempt = 0; !socket_; ++attempt) {
      if (deadline.exhausted()) throw deadline.timeout(store.party + ", which cannot be reached");
      if (attempt > 0) deadline.pause();
      socket_ = connect_to(addresses[attempt % addresses.size()], deadline);
    }
    store.say(raw(Query::validate) + raw(password));
    return store;
  }

  [[nodiscard]] bool holds(const BlockingSocket& store, const std::string& key) const {
    store.say(raw(Query::check) + raw(uint64_t{1}) + sized(prefix_ + key));
    return store.hear(1).front() == 0;
  }

  static Failure misunderstanding(const BlockingSocket& store) {
    return {TUTTI_SYSTEM_ERROR, store.party + " gave an answer that makes no sense; set address"};
  }

  HostAndPort address_;
  std::string prefix_;
  Descriptor socket_;
};

}  // namespace

std::unique_ptr<KeyValueStore> open_torch_store(const HostAndPort& address,
                                                const std::string& run) {
  return std::make_unique<TorchStore>(address, run);
}

}  // namespace tutti
