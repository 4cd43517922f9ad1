// A module whose links fail at the stage that the variable FAULTY_STAGE names, and otherwise
// swallow every message. It is also built with INTERFACE_VERSION, as if for another release.
#include <sys/eventfd.h>
#include <unistd.h>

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

class FaultyLink final : public ModuleLink {
 public:
  explicit FaultyLink(int socket) : ModuleLink(socket) { reach("open"); }

  [[nodiscard]] std::string address() const override { return std::string(60'000, 'x'); }
  void join(std::string_view /*peer_address*/) override { reach("join"); }
  bool has_room(size_t /*size*/) override {
    reach("has_room");
    return false;
  }
  const std::byte* send(uint64_t, std::span<const std::byte>, Lending) override { return nullptr; }
  std::byte* reserve(size_t /*size*/) override { return nullptr; }
  void commit(uint64_t /*signature*/) override {}
  void flush() override {}
  bool delivered() override { return true; }
  const Message* peek() override { return nullptr; }
  const std::byte* fetch(std::byte* /*target*/) override { return nullptr; }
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

class FaultyModule final : public Module {
 public:
  std::unique_ptr<ModuleLink> open(int socket) override {
    return std::make_unique<FaultyLink>(socket);
  }
};

std::unique_ptr<Module> make(const ModuleContext& /*context*/) {
  reach("make");
  return std::make_unique<FaultyModule>();
}

}  // namespace

const ModuleEntry tutti_module{INTERFACE_VERSION, make};
