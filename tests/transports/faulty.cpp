// A module whose links fail at the stage that the variable FAULTY_STAGE names, and otherwise
// swallow every message. It is also built with INTERFACE_VERSION, as if for another release.
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <tutti/module.hpp>

#ifndef INTERFACE_VERSION
#define INTERFACE_VERSION tutti::module_interface_version
#endif

namespace {

using namespace tutti;

bool is_faulty(const std::string& stage) {
  const char* faulty = std::getenv("FAULTY_STAGE");
  return faulty != nullptr && stage == faulty;
}

void reach(const std::string& stage) {
  if (is_faulty(stage)) throw Failure(TUTTI_SYSTEM_ERROR, "a fault in " + stage);
}

class FaultyLink final : public TransportLink {
 public:
  explicit FaultyLink(const LinkRequest& request) : TransportLink(request) { reach("open"); }

  [[nodiscard]] std::string address() const override { return std::string(60'000, 'x'); }
  bool join(std::string_view /*peer_address*/) override {
    reach("join");
    return true;
  }
  bool has_room(size_t /*size*/) override {
    reach("has_room");
    return false;
  }
  const std::byte* send(uint64_t, std::span<const std::byte>, Lending) override { return nullptr; }
  std::byte* reserve(size_t /*size*/) override { return nullptr; }

  void flush() override {}

  const Message* peek() override { return nullptr; }

  bool release() override { return true; }

  // A verbs link that breaks closes the descriptors that it has just given.
  void arm(bool /*receiving*/, std::vector<pollfd>& entries) override {
    entries.push_back({own_socket(), POLLIN, 0});
    if (!is_faulty("arm")) return;
    entries.push_back({eventfd(0, EFD_CLOEXEC), POLLIN, 0});
    close(entries.back().fd);
    set_closed("a fault in arm");
  }

  void disarm(bool /*fired*/) override {}
};

class FaultyTransport final : public Transport {
 public:
  std::unique_ptr<TransportLink> connect(const LinkRequest& request) override {
    return std::make_unique<FaultyLink>(request);
  }
};

constexpr std::array<std::string_view, 1> keys{"faulty_reason"};

// The setting shows in the text of the failure.
std::unique_ptr<Transport> make(const ModuleContext& context) {
  reach("make");
  const auto reason = context.settings.find("faulty_reason");
  if (reason != context.settings.end()) throw Failure(TUTTI_SYSTEM_ERROR, reason->second);
  return std::make_unique<FaultyTransport>();
}

}  // namespace

const ModuleEntry tutti_module{INTERFACE_VERSION, make, nullptr, keys};
