// A transport that is loaded at run time. The library does the talking by which two ranks set up a
// link, tests the path, and falls back if that fails, so a module supplies little more than a Link.
// It needs only this header, and links against nothing of tutti's. See docs/transports.md.
#pragma once

#include <sys/socket.h>

#include <tutti/transport.hpp>

#include <functional>
#include <optional>
#include <string_view>

namespace tutti {

// Grows with every change to this header or to transport.hpp that a release brings.
inline constexpr int module_interface_version = 2;

// The settings whose keys start with verbs_.
struct VerbsSettings {
  std::vector<std::string> devices;
  std::optional<int> gid;
  std::optional<int> mtu;
  int traffic_class = 0;
  int service_level = 0;
  bool pin = true;
};

// What the library offers to a module.
struct ModuleContext {
  using Maker = std::function<std::shared_ptr<void>(std::span<std::byte> buffer)>;

  // The only safe cache for anything that depends on an address. If `bytes` lie in a buffer from
  // tutti_mem_alloc or tutti_mem_register, returns what `make` gave for that whole buffer when
  // `owner` first asked; the library drops it before the buffer goes. Otherwise returns null.
  std::shared_ptr<void> (*keep)(std::span<const std::byte> bytes, const void* owner,
                                const Maker& make);
  VerbsSettings verbs;
};

// The socket leads to the peer and outlives the link. It shows that the peer is gone, which many
// networks cannot.
class ModuleLink : public Link {
 public:
  explicit ModuleLink(int socket) : socket_(socket) {}

  // What the other end needs in order to reach this one: any bytes, at most 64 KiB.
  [[nodiscard]] virtual std::string address() const = 0;
  // Neither end sends or receives before both have joined. Throws if the ends do not suit each
  // other.
  virtual void join(std::string_view peer_address) = 0;
  bool handshake() final { return tested_ = true; }

 protected:
  [[nodiscard]] pollfd departure() const { return {socket_, POLLRDHUP, 0}; }
  [[nodiscard]] bool peer_is_gone() const {
    pollfd entry = departure();
    return poll(&entry, 1, 0) == 1;
  }
  // The library talks over the socket until the path has passed its test, and this is -1 till then.
  [[nodiscard]] int own_socket() const { return tested_ ? socket_ : -1; }
  // Tells the peer that this end is gone.
  void hang_up() const { shutdown(own_socket(), SHUT_WR); }

 private:
  int socket_;
  bool tested_ = false;
};

// One rank's use of the transport. Its links share no window, different threads may use different
// ones at once, and they may outlive it.
class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  virtual std::unique_ptr<ModuleLink> open(int socket) = 0;
};

struct ModuleEntry {
  int version = module_interface_version;  // First in every version.
  // Throws a Failure that says why the transport is unusable. TUTTI_UNSUPPORTED means that this
  // host lacks it, which is no cause for a warning.
  std::unique_ptr<Module> (*make)(const ModuleContext& context) = nullptr;
  // Lines for tutti-info, if the module has any.
  std::vector<std::string> (*survey)(const ModuleContext& context) = nullptr;
};

}  // namespace tutti

// Each module defines this.
extern "C" [[gnu::visibility("default")]] const tutti::ModuleEntry tutti_module;
