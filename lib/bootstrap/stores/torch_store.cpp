// torchrun's TCPStore, which outlives the workers that torchrun restarts.
// A request is a byte for its kind and then its arguments. A text is a 64-bit length and its bytes.

#include "lib/bootstrap/root_address.hpp"
#include "lib/bootstrap/stores/blocking_socket.hpp"
#include "lib/bootstrap/stores/store.hpp"

namespace tutti {
namespace {

enum class Command : uint8_t { validate = 0, set = 1, get = 3, check = 5 };
constexpr uint32_t password = 0x3c85f7ce;
constexpr double connect_seconds = 3;

std::string raw(const auto& value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }
std::string sized(const std::string& text) { return raw(uint64_t{text.size()}) + text; }

Descriptor connect_to(const Address& address, InitDeadline& deadline) {
  Descriptor socket = start_connecting(address);
  if (!socket) throw_if_shortage("open a socket");
  pollfd entry{socket.get(), POLLOUT, 0};
  const double until = deadline.waited() + connect_seconds;
  while (socket && entry.revents == 0 && deadline.waited() < until) {
    deadline.wait(std::span(&entry, 1));
  }
  return entry.revents == POLLOUT ? std::move(socket) : Descriptor();
}

class TorchStore final : public KeyValueStore {
 public:
  TorchStore(HostAndPort address, std::string run, InitDeadline& deadline)
      : KeyValueStore(Scope::any_job, deadline),
        address_(std::move(address)),
        prefix_(std::move(run) + "/") {}

 private:
  void set(const std::string& key, const std::string& value) override {
    connection().write(raw(Command::set) + sized(prefix_ + key) + sized(value));
    if (!holds(key)) throw bad_answer();
  }

  std::optional<std::string> get(const std::string& key) override {
    if (!holds(key)) return std::nullopt;
    store_.write(raw(Command::get) + sized(prefix_ + key));
    uint64_t size = 0;
    std::memcpy(&size, store_.read(sizeof size).data(), sizeof size);
    if (size >= TUTTI_TICKET_SIZE) throw bad_answer();
    return store_.read(size);
  }

  const BlockingSocket& connection() {
    if (socket_) return store_;
    const std::vector<Address> addresses = resolve(address_, Host::survey(), deadline_);
    for (size_t attempt = 0; !socket_; ++attempt) {
      if (attempt > 0) deadline_.retry(store_.server + ", which cannot be reached");
      socket_ = connect_to(addresses[attempt % addresses.size()], deadline_);
    }
    store_.write(raw(Command::validate) + raw(password));
    return store_;
  }

  bool holds(const std::string& key) {
    connection().write(raw(Command::check) + raw(uint64_t{1}) + sized(prefix_ + key));
    return store_.read(1).front() == 0;
  }

  [[nodiscard]] Failure bad_answer() const {
    return {TUTTI_SYSTEM_ERROR, store_.server + " gave an answer that makes no sense; set address"};
  }

  HostAndPort address_;
  std::string prefix_;
  Descriptor socket_;
  const BlockingSocket store_{
      socket_, fmt::format("torchrun's store at {}:{}", address_.host, address_.port), deadline_};
};

}  // namespace

std::unique_ptr<KeyValueStore> open_torch_store(const HostAndPort& address, const std::string& run,
                                                InitDeadline& deadline) {
  return std::make_unique<TorchStore>(address, run, deadline);
}

}  // namespace tutti
