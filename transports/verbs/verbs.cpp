// The verbs transport. Each message is a record that the sender writes into a ring at its peer, on
// the first rail; the write's immediate value announces it and returns credits. A small message
// lies in its record. The record of a large one says where it lies, and the peer reads it from
// there, a stripe on each rail. So no device ever writes to a caller's buffer but at its owner's
// request, and destroying the queue pairs ends all access.
#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "transports/credits.hpp"
#include "transports/verbs/pinning.hpp"
#include "transports/verbs/rail.hpp"

namespace tutti::verbs {
namespace {

struct Header {
  uint64_t signature;
  uint64_t size;
};

struct Reference {
  uint64_t address;
  std::array<uint32_t, max_rails> keys;
};

// A message up to this size is copied into the ring: 16 KiB of data, with room for an envelope.
constexpr size_t small_bytes = 17 << 10;
constexpr size_t ring_bytes = 96 << 10;

constexpr size_t contents_bytes(size_t size) {
  return sizeof(Header) + (size <= small_bytes ? size : sizeof(Reference));
}
// Records share no cache line.
constexpr size_t record_bytes(size_t size) { return (contents_bytes(size) + 63) / 64 * 64; }

// A record that starts near the end of the ring runs on past it.
constexpr size_t ring_room = ring_bytes + record_bytes(small_bytes);
static_assert(link_depth * record_bytes(small_bytes) <= ring_bytes / 4 * 3);

// An immediate value is a Credit, with this bit if a record came with it.
constexpr uint32_t with_record = 1 << 16;

struct LinkAddress {
  uint64_t inbox;
  uint32_t inbox_key;
  uint32_t rail_count;
  std::array<RailAddress, max_rails> rails;
};

// What the links of a rank share.
struct Fabric {
  VerbsSettings settings;
  std::vector<Port> ports;
  std::vector<std::shared_ptr<Device>> devices;  // One for each port.
  std::optional<Pinning> pinning;
};

class VerbsLink final : public TransportLink {
 public:
  VerbsLink(const LinkRequest& request, std::shared_ptr<Fabric> fabric)
      : TransportLink(request),
        fabric_(std::move(fabric)),
        pinning_(*fabric_->pinning),
        rings_(2 * ring_room),
        rings_registration_(
            Registration::require(fabric_->devices.front(), rings_.bytes(),
                                  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)) {
    for (size_t index = 0; index < fabric_->ports.size(); ++index) {
      // As many credits as records can be on their way.
      const int receives = index == 0 ? 2 * credit_messages : 0;
      rails_.emplace_back(fabric_->devices[index], fabric_->ports[index], fabric_->settings,
                          receives);
    }
  }

  [[nodiscard]] std::string address() const override {
    LinkAddress mine{reinterpret_cast<uintptr_t>(inbox()), rings_registration_->remote_key(),
                     static_cast<uint32_t>(rails_.size())};
    for (size_t index = 0; index < rails_.size(); ++index)
      mine.rails.at(index) = rails_[index].address();
    return {reinterpret_cast<const char*>(&mine), sizeof mine};
  }

  bool join(std::string_view peer_address) override {
    LinkAddress theirs{};
    peer_address.copy(reinterpret_cast<char*>(&theirs), sizeof theirs);
    if (peer_address.size() != sizeof theirs || theirs.rail_count == 0) throw malformed();
    peer_inbox_ = theirs.inbox;
    peer_inbox_key_ = theirs.inbox_key;
    while (rails_.size() > theirs.rail_count) rails_.pop_back();
    for (size_t index = 0; index < rails_.size(); ++index)
      rails_[index].connect(theirs.rails.at(index));
    return true;
  }

  bool has_room(size_t size) override {
    reserved_block_.reset();
    if (fits(size)) return true;
    poll();
    return fits(size);
  }

  std::byte* reserve(size_t size) override {
    if (size <= small_bytes) return next_record() + sizeof(Header);
    return reserved_block_.emplace(pinning_.take_block(size)).data;
  }

  const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                        Lending lending) override {
    if (bytes.size() <= small_bytes) {
      std::byte* const slot = reserve(bytes.size());
      if (bytes.data() != slot) std::ranges::copy(bytes, slot);
      write_record(signature, bytes.size());
      return bytes.data();
    }
    // A reserved slot is such a block, and so is a copy that another link has staged.
    std::optional<Pinned> pinned = pinning_.find_block(bytes.data());
    if (!pinned && lending == Lending::lend) pinned = pinning_.pin(bytes, Pinning::Use::source);
    if (!pinned) {
      std::ranges::copy(bytes, reserve(bytes.size()));
      pinned = reserved_block_;
    }
    const std::byte* const staged = pinned->data;
    refer(signature, *std::move(pinned), bytes.size());
    return staged;
  }

  void flush() override { poll(); }

  bool delivered() override {
    look_for_peer();
    bool settled = false;
    drive([&] { settled = rails_.front().settle(); });
    return closed() || (settled && !busy());
  }

  const Message* peek() override {
    if (has_message_) return &message_;
    if (arrived_ == returns_.count()) poll();
    if (arrived_ == returns_.count()) return nullptr;
    const std::byte* record = inbox() + returns_.end() % ring_bytes;
    Header header{};
    std::memcpy(&header, record, sizeof header);
    if (header.size > max_message_bytes) throw malformed();
    message_ = {header.signature, header.size, record + sizeof header};
    if (header.size > small_bytes) {
      std::memcpy(&reference_, std::exchange(message_.data, nullptr), sizeof reference_);
    }
    has_message_ = true;
    return &message_;
  }

  const std::byte* fetch(std::byte* target) override {
    if (message_.data != nullptr) return message_.data;
    if (landing_ || !start_reading(target)) poll();
    if (!landing_ && !start_reading(target)) return nullptr;
    if (closed() || std::ranges::any_of(rails_, &Rail::is_reading)) return nullptr;
    // The sender is waiting for this, and the record is needed no more.
    return_credit(true);
    return message_.data = landing_->data;
  }

  bool release() override {
    if (message_.size <= small_bytes) return_credit(false);
    landing_.reset();
    has_message_ = false;
    return true;
  }

  // A completion raises an event only if it comes after Rail::arm, so `poll` takes the earlier
  // ones.
  void arm(bool /*receiving*/, std::vector<pollfd>& entries) override {
    drive([&] {
      for (Rail& rail : rails_) entries.push_back(rail.arm());
    });
    poll();
    entries.push_back(hang_up_entry());
  }

  void disarm(bool fired) override {
    if (!fired) return;
    for (Rail& rail : rails_) rail.clear_events();
    look_for_peer();
  }

 private:
  // A large message that the peer has yet to read.
  struct Loan {
    uint64_t number;
    size_t size;
    Pinned memory;
  };

  static Failure malformed() {
    return {TUTTI_SYSTEM_ERROR, "a peer sent a malformed message through verbs"};
  }

  [[nodiscard]] std::byte* inbox() const { return rings_.bytes().data(); }
  // A record is built in the second ring, at the place that it will have in the peer's first.
  [[nodiscard]] std::byte* next_record() const {
    return inbox() + ring_room + credits_.end() % ring_bytes;
  }

  [[nodiscard]] bool fits(size_t size) const {
    if (size > small_bytes && lent_bytes_ + size > link_depth * max_message_bytes) return false;
    return credits_.fits(record_bytes(size)) &&
           (closed() || rails_.front().has_room(record_bytes(size)));
  }

  // A peer cannot read from a process that has ended, so even a staged message keeps the link busy.
  void refer(uint64_t signature, Pinned memory, size_t size) {
    Reference reference{reinterpret_cast<uintptr_t>(memory.data)};
    for (size_t index = 0; index < rails_.size(); ++index) {
      reference.keys.at(index) = memory.on_rail.at(index)->remote_key();
    }
    std::memcpy(next_record() + sizeof(Header), &reference, sizeof reference);
    loans_.push_back({credits_.sent(), size, std::move(memory)});
    lent_bytes_ += size;
    set_busy(true);
    write_record(signature, size);
  }

  void write_record(uint64_t signature, size_t size) {
    const Header header{signature, size};
    std::memcpy(next_record(), &header, sizeof header);
    const Move move{{next_record(), contents_bytes(size)},
                    rings_registration_->local_key(),
                    peer_inbox_ + credits_.end() % ring_bytes,
                    peer_inbox_key_};
    credits_.add(record_bytes(size));
    drive([&] { rails_.front().write(move, with_record | returns_.tell()); });
  }

  // A buffer that cannot be registered gets its bytes by way of a block.
  bool start_reading(std::byte* target) {
    const size_t size = message_.size;
    if (closed() ||
        !std::ranges::all_of(rails_, [&](const Rail& rail) { return rail.has_room(size); })) {
      return false;
    }
    if (target != nullptr) landing_ = pinning_.pin({target, size}, Pinning::Use::target);
    const Pinned& landing = landing_ ? *landing_ : landing_.emplace(pinning_.take_block(size));
    drive([&] {
      for (size_t index = 0; index < rails_.size(); ++index) {
        const size_t begin = size * index / rails_.size();
        const size_t end = size * (index + 1) / rails_.size();
        rails_[index].read({{landing.data + begin, end - begin},
                            landing.on_rail.at(index)->local_key(),
                            reference_.address + begin,
                            reference_.keys.at(index)});
      }
    });
    return true;
  }

  void return_credit(bool urgent) {
    returns_.add(record_bytes(message_.size), urgent);
    if (returns_.due()) poll();
  }

  void poll() {
    drive([&] {
      Rail& first = rails_.front();
      for (Rail& rail : rails_) {
        if (&rail != &first && !rail.is_reading()) continue;
        rail.poll([&](uint32_t note) {
          credits_.take(static_cast<Credit>(note));
          if ((note & with_record) != 0) ++arrived_;
        });
      }
      if (returns_.due() && first.has_room(0))
        first.write({{}, 0, peer_inbox_, peer_inbox_key_}, returns_.tell());
    });
    for (; !loans_.empty() && loans_.front().number < credits_.credited(); loans_.pop_front()) {
      lent_bytes_ -= loans_.front().size;
    }
    set_busy(!loans_.empty() || (returns_.due() && !closed()));
  }

  // An idle queue pair does not notice its peer's death, but the socket does. All that the peer
  // wrote has arrived before the socket closes, so `poll` comes between the look and the close.
  void look_for_peer() {
    const bool gone = peer_is_gone();
    poll();
    if (gone) close({});
  }

  void drive(const auto& action) {
    try {
      if (!closed()) action();
    } catch (const Broken& broken) {
      close(peer_is_gone() ? "" : broken.what());
      hang_up();
    }
  }

  void close(const std::string& why) {
    rails_.clear();
    set_closed(why);
  }

  std::shared_ptr<Fabric> fabric_;
  Pinning& pinning_;
  LazyMemory rings_;
  std::shared_ptr<Registration> rings_registration_;
  uint64_t peer_inbox_ = 0;
  uint32_t peer_inbox_key_ = 0;

  SenderCredits credits_{ring_bytes};

  std::optional<Pinned> reserved_block_;
  std::deque<Loan> loans_;
  size_t lent_bytes_ = 0;

  ReaderCredits returns_{ring_bytes};
  uint64_t arrived_ = 0;
  Message message_{};
  bool has_message_ = false;
  Reference reference_{};
  std::optional<Pinned> landing_;  // Set once the reads have been posted.

  std::vector<Rail> rails_;  // Last, so that the devices stop before any memory goes.
};

class VerbsTransport final : public Transport {
 public:
  explicit VerbsTransport(const ModuleContext& context) {
    fabric_->settings = VerbsSettings::from(context);
    std::vector<Port> ports = list_ports();
    choose_ports(ports, fabric_->settings);
    fabric_->ports = chosen_ports(ports, fabric_->settings);
    for (const Port& port : fabric_->ports) fabric_->devices.push_back(Device::open(port.device));
    fabric_->pinning.emplace(fabric_->devices, context, fabric_->settings.pin);
  }

  std::unique_ptr<TransportLink> connect(const LinkRequest& request) override {
    return std::make_unique<VerbsLink>(request, fabric_);
  }

 private:
  std::shared_ptr<Fabric> fabric_ = std::make_shared<Fabric>();
};

std::unique_ptr<Transport> make(const ModuleContext& context) {
  return std::make_unique<VerbsTransport>(context);
}

std::vector<std::string> survey(const ModuleContext& context) {
  std::vector<Port> ports = list_ports();
  const VerbsSettings settings = VerbsSettings::from(context);
  choose_ports(ports, settings);
  return describe(ports, settings);
}

}  // namespace
}  // namespace tutti::verbs

const tutti::ModuleEntry tutti_module{.make = tutti::verbs::make, .survey = tutti::verbs::survey};
