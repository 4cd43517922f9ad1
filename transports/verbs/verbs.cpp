// The verbs transport. Each message is a record that the sender writes into a ring at its peer, on
// the first rail; the write's immediate value announces it and returns credits. A small message
// lies in its record. The record of a large one says where it lies, and the peer reads it from
// there, a stripe on each rail. So no device ever writes to a caller's buffer but at its owner's
// request, and destroying the queue pairs ends all access.
//
// A read costs a round trip, and a NIC has few reads under way at once. So on a long path the rings
// grow until every message lies in its record, and until they hold what the path does. Only a
// message in a GPU's memory never does, since no CPU may copy it there.
#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <utility>

#include "transports/credits.hpp"
#include "transports/verbs/fabric.hpp"
#include "transports/verbs/gpu_direct.hpp"
#include "transports/verbs/wire.hpp"

namespace tutti::verbs {
namespace {

// Roughly what a device locks for the entries that one message needs in the queues.
constexpr size_t queue_bytes_per_message = 640;

class VerbsLink final : public TransportLink {
 public:
  VerbsLink(const LinkRequest& request, std::shared_ptr<Fabric> fabric)
      : TransportLink(request),
        fabric_(std::move(fabric)),
        pinning_(fabric_->pinning),
        flight_bytes_(request.flight_bytes),
        first_memory_(std::make_shared<RingMemory>(fabric_->devices.front(),
                                                   answer_out + sizeof(RingAddress))),
        outbox_({}, first_memory_, RingShape().room()),
        may_grow_(flight_bytes_ != 0),
        inbox_({}, first_memory_, 0) {
    deepen_queues();
    for (size_t index = 0; index < fabric_->ports.size(); ++index) {
      // As many credits as records can be on their way.
      const uint64_t messages = index == 0 ? messages_ : 0;
      rails_.emplace_back(fabric_->devices[index], fabric_->ports[index], fabric_->settings,
                          std::max(messages, Rail::min_sends), static_cast<int>(2 * messages));
    }
  }

  [[nodiscard]] std::string address() const override {
    LinkAddress mine{inbox_.address(), static_cast<uint32_t>(messages_),
                     static_cast<uint32_t>(rails_.size())};
    for (size_t index = 0; index < rails_.size(); ++index)
      mine.rails.at(index) = rails_[index].address();
    return {reinterpret_cast<const char*>(&mine), sizeof mine};
  }

  bool join(std::string_view peer_address) override {
    LinkAddress theirs{};
    peer_address.copy(reinterpret_cast<char*>(&theirs), sizeof theirs);
    if (peer_address.size() != sizeof theirs || theirs.rail_count == 0) throw malformed();
    peer_inbox_ = peer_first_memory_ = theirs.inbox;
    const auto messages = std::clamp<uint64_t>(theirs.messages, credit_messages, messages_);
    credits_ = {outbox_.bytes, std::bit_floor(messages)};
    while (rails_.size() > theirs.rail_count) rails_.pop_back();
    for (size_t index = 0; index < rails_.size(); ++index)
      rails_[index].connect(theirs.rails.at(index));
    return true;
  }

  [[nodiscard]] std::vector<NetworkPort> ports() const override {
    std::vector<NetworkPort> used;
    for (size_t index = 0; index < rails_.size(); ++index)
      used.push_back({fabric_->ports[index].name(), rails_[index].address().mtu});
    return used;
  }

  bool has_room(size_t size) override {
    reserved_block_.reset();
    if (fits(size) && !needs_larger_ring(size)) return true;
    poll();
    if (needs_larger_ring(size)) grow_outbox(size);
    return fits(size);
  }

  std::byte* reserve(size_t size) override {
    if (outbox_.holds(size)) return outbox_.record() + sizeof(Header);
    return reserved_block_.emplace(pinning_.take_block(size)).data;
  }

  const std::byte* send(uint64_t signature, std::span<const std::byte> bytes,
                        Lending lending) override {
    if (outbox_.holds(bytes.size())) {
      std::byte* const slot = reserve(bytes.size());
      if (bytes.data() != slot) std::ranges::copy(bytes, slot);
      write_record({signature, static_cast<uint32_t>(bytes.size())});
      return bytes.data();
    }
    // A reserved slot is such a block, and so is a copy that another link has staged.
    std::optional<Pinned> pinned = pinning_.find_block(bytes.data());
    if (!pinned && lending != Lending::copy) pinned = pinning_.pin(bytes, Pinning::Use::source);
    if (!pinned) {
      std::ranges::copy(bytes, reserve(bytes.size()));
      pinned = reserved_block_;
    }
    const std::byte* const staged = pinned->data;
    refer({signature, static_cast<uint32_t>(bytes.size())}, *std::move(pinned));
    return staged;
  }

  bool attach(const DeviceMemory& memory) override {
    if (!gpu_) gpu_ = GpuPath::try_make(*fabric_, memory, rails_.size());
    return gpu_ != nullptr;
  }

  void send_from_device(uint64_t signature, uint64_t address, size_t size) override {
    refer({signature, static_cast<uint32_t>(size), 1}, on_gpu(address, size));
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
    while (!next_inboxes_.empty() && next_inboxes_.front().first_record <= returns_.count()) {
      inbox_ = std::move(next_inboxes_.front().ring);
      next_inboxes_.erase(next_inboxes_.begin());
    }
    const std::byte* record = inbox_.record();
    std::memcpy(&header_, record, sizeof header_);
    if (header_.size > max_message_bytes) throw malformed();
    message_ = {header_.signature, header_.size, record + sizeof header_};
    if (!lies_in_record()) {
      std::memcpy(&reference_, std::exchange(message_.data, nullptr), sizeof reference_);
    }
    has_message_ = true;
    return &message_;
  }

  const std::byte* fetch(std::byte* target) override {
    if (message_.data != nullptr) return message_.data;
    if (!read([&] { return landing_for(target); })) return nullptr;
    // The sender is waiting for this, and the record is needed no more.
    return_credit(true);
    return message_.data = landing_->data;
  }

  // The credit waits for the flush. It lets the sender leave, which would close this link.
  bool fetch_to_device(uint64_t address) override {
    if (is_on_gpu_) return true;
    if (message_.data != nullptr) throw malformed();
    if (!read([&] { return on_gpu(address, message_.size); })) return false;
    drive([&] { is_on_gpu_ = gpu_->flush(*landing_); });
    if (is_on_gpu_) return_credit(true);
    return is_on_gpu_;
  }

  bool release() override {
    if (lies_in_record()) return_credit(false);
    landing_.reset();
    has_message_ = is_on_gpu_ = false;
    return true;
  }

  // A completion raises an event only if it comes after Rail::arm, so `poll` takes the earlier
  // ones.
  void arm(bool /*receiving*/, std::vector<pollfd>& entries) override {
    drive([&] {
      for (Rail& rail : rails_) entries.push_back(rail.arm());
      if (gpu_) gpu_->arm(entries);
    });
    poll();
    entries.push_back(hang_up_entry());
  }

  void disarm(bool fired) override {
    if (!fired) return;
    for (Rail& rail : rails_) rail.clear_events();
    if (gpu_) gpu_->clear_events();
    look_for_peer();
  }

 private:
  // A large message that the peer has yet to read.
  struct Loan {
    uint64_t number;
    size_t host_bytes;  // A GPU's memory is pinned anyway, so lending it counts against no limit.
    Pinned memory;
  };

  // A larger ring that the peer has been given.
  struct NextInbox {
    Ring ring;
    uint64_t first_record = UINT64_MAX;  // Unknown until that record arrives.
  };

  // A ring that is kept until the first rail has completed this many requests.
  struct OldOutbox {
    Ring ring;
    uint64_t requests;
  };

  static Failure malformed() {
    return {TUTTI_SYSTEM_ERROR, "a peer sent a malformed message through verbs"};
  }

  // Queues cannot grow later. A device is sure to make only those that a short path needs.
  void deepen_queues() {
    const ibv_device_attr& limits = fabric_->devices.front()->limits();
    const unsigned possible = std::min(limits.max_qp_wr, limits.max_cqe) / 4;
    const uint64_t wanted =
        std::min<uint64_t>(credit_messages_for(flight_bytes_), std::bit_floor(possible));
    if (wanted > messages_) queues_allowance_ = try_allow(wanted * queue_bytes_per_message);
    if (queues_allowance_) messages_ = wanted;
  }

  // On a long path each loan costs the reader a round trip, and a larger ring comes after only one.
  [[nodiscard]] bool may_lend(size_t size) const {
    if (next_outbox_ && loans_.size() >= link_depth) return false;
    return lent_bytes_ + size <= link_depth * max_message_bytes;
  }

  [[nodiscard]] bool fits(size_t size) const {
    if (!outbox_.holds(size) && !may_lend(size)) return false;
    const size_t bytes = outbox_.record_bytes(size);
    return credits_.fits(bytes) && (closed() || rails_.front().has_room(bytes, 0));
  }

  // The test of the path, which ends when the link gets its socket, must not make every link grow.
  [[nodiscard]] bool needs_larger_ring(size_t size) const {
    return may_grow_ && own_socket() >= 0 && !closed() &&
           !(outbox_.holds(size) && credits_.has_bytes_for(outbox_.record_bytes(size)));
  }

  // Only `has_room` changes the ring, so a reserved slot stays where it is. If either end lacks the
  // locked memory, the link keeps the ring that it has for good.
  void grow_outbox(size_t size) {
    if (next_outbox_ && answer_) change_outbox(*std::exchange(answer_, std::nullopt));
    if (next_outbox_ || !needs_larger_ring(size)) return;
    RingShape shape = RingShape::of(outbox_.level + 1, flight_bytes_);
    if (!shape.holds(size)) shape = RingShape::of(shape.level + 1, flight_bytes_);
    if (shape.bytes > outbox_.bytes && shape.level <= RingShape::max_level) {
      next_outbox_ = Ring::try_make(fabric_->devices.front(), shape);
    }
    may_grow_ = next_outbox_.has_value();
    if (may_grow_) request_due_ = with_request | shape.level << level_shift;
    drive([&] { write_notes(); });
  }

  void change_outbox(RingAddress answer) {
    std::optional<Ring> next = std::exchange(next_outbox_, std::nullopt);
    may_grow_ = next && answer.address != 0;
    if (!next || !may_grow_) return;
    old_outboxes_.push_back({std::exchange(outbox_, *std::move(next)), rails_.front().posted()});
    peer_inbox_ = answer;
    credits_.grow_to(outbox_.bytes);
  }

  // Levels only rise, which bounds what a peer can make this end lock.
  void answer_request(unsigned level) {
    const Ring& last = next_inboxes_.empty() ? inbox_ : next_inboxes_.back().ring;
    const RingShape shape = RingShape::of(level, flight_bytes_);
    if (flight_bytes_ == 0 || shape.bytes <= last.bytes) throw Broken(malformed().what());
    std::optional<Ring> ring = Ring::try_make(fabric_->devices.front(), shape);
    const RingAddress answer = ring ? ring->address() : RingAddress{};
    if (ring) next_inboxes_.push_back({*std::move(ring)});
    std::memcpy(first_memory_->pages.data() + answer_out, &answer, sizeof answer);
    answer_due_ = true;
  }

  // A peer cannot read from a process that has ended, so even a staged message keeps the link busy.
  void refer(const Header& header, Pinned memory) {
    Reference reference{reinterpret_cast<uintptr_t>(memory.data)};
    for (size_t index = 0; index < rails_.size(); ++index) {
      reference.keys.at(index) = memory.on_rail.at(index)->remote_key();
    }
    std::memcpy(outbox_.record() + sizeof(Header), &reference, sizeof reference);
    loans_.push_back({credits_.sent(), header.on_gpu != 0 ? 0 : header.size, std::move(memory)});
    lent_bytes_ += loans_.back().host_bytes;
    set_busy(true);
    write_record(header);
  }

  void write_record(const Header& header) {
    const size_t size = header.size_in_ring();
    std::memcpy(outbox_.record(), &header, sizeof header);
    const Move move{{outbox_.record(), outbox_.contents_bytes(size)},
                    outbox_.local_key(),
                    peer_inbox_.address + outbox_.offset(),
                    static_cast<uint32_t>(peer_inbox_.key)};
    credits_.add(outbox_.record_bytes(size));
    outbox_.advance(size);
    const uint32_t note = with_record | outbox_.level << level_shift;
    drive([&] { rails_.front().write(move, note | returns_.tell()); });
  }

  // Writes the notes that are due and have no record to go with, if the rail has room.
  void write_notes() {
    const auto write = [&](uint32_t note, size_t answer_bytes) {
      if (!rails_.front().has_room(answer_bytes)) return false;
      rails_.front().write({{first_memory_->pages.data() + answer_out, answer_bytes},
                            first_memory_->registration->local_key(),
                            peer_first_memory_.address + answer_in,
                            static_cast<uint32_t>(peer_first_memory_.key)},
                           note | returns_.tell());
      return true;
    };
    if (request_due_ != 0 && write(request_due_, 0)) request_due_ = 0;
    if (answer_due_ && write(with_answer, sizeof(RingAddress))) answer_due_ = false;
    if (returns_.due()) write(0, 0);
  }

  void take_note(uint32_t note) {
    credits_.take(static_cast<Credit>(note));
    const unsigned level = note >> level_shift & RingShape::max_level;
    if ((note & with_record) != 0) {
      for (NextInbox& next : next_inboxes_) {
        if (next.ring.level <= level) next.first_record = std::min(next.first_record, arrived_);
      }
      ++arrived_;
    } else if ((note & with_request) != 0) {
      answer_request(level);
    } else if ((note & with_answer) != 0) {
      std::memcpy(&answer_.emplace(), first_memory_->pages.data() + answer_in, sizeof(RingAddress));
    }
  }

  [[nodiscard]] bool lies_in_record() const {
    return header_.on_gpu == 0 && inbox_.holds(header_.size);
  }

  // A buffer that cannot be registered gets its bytes by way of a block.
  Pinned landing_for(std::byte* target) {
    std::optional<Pinned> pinned;
    if (target != nullptr) pinned = pinning_.pin({target, message_.size}, Pinning::Use::target);
    return pinned ? *std::move(pinned) : pinning_.take_block(message_.size);
  }

  [[nodiscard]] Pinned on_gpu(uint64_t address, size_t size) const {
    if (!gpu_) throw Failure(TUTTI_INVALID_ARGUMENT, "no GPU memory is attached to the link");
    return gpu_->at(address, size);
  }

  // Returns whether the reads of the oldest message have completed. `find_landing` is called once.
  bool read(const auto& find_landing) {
    if (landing_ || !start_reading(find_landing)) poll();
    if (!landing_ && !start_reading(find_landing)) return false;
    return !closed() && std::ranges::none_of(rails_, &Rail::is_reading);
  }

  bool start_reading(const auto& find_landing) {
    const size_t size = message_.size;
    if (closed() ||
        !std::ranges::all_of(rails_, [&](const Rail& rail) { return rail.has_room(size); })) {
      return false;
    }
    const Pinned& landing = landing_.emplace(find_landing());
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
    returns_.add(inbox_.record_bytes(header_.size_in_ring()), urgent);
    inbox_.advance(header_.size_in_ring());
    if (returns_.due()) poll();
  }

  void poll() {
    drive([&] {
      Rail& first = rails_.front();
      for (Rail& rail : rails_) {
        if (&rail != &first && !rail.is_reading()) continue;
        rail.poll([&](uint32_t note) { take_note(note); });
      }
      write_notes();
      std::erase_if(old_outboxes_,
                    [&](const OldOutbox& old) { return old.requests <= first.completed(); });
    });
    for (; !loans_.empty() && loans_.front().number < credits_.credited(); loans_.pop_front()) {
      lent_bytes_ -= loans_.front().host_bytes;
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
  size_t flight_bytes_;
  uint64_t messages_ = credit_messages;
  Allowance queues_allowance_;
  std::shared_ptr<RingMemory> first_memory_;
  RingAddress peer_first_memory_;

  Ring outbox_;
  RingAddress peer_inbox_;
  SenderCredits credits_{RingShape().bytes, credit_messages};

  bool may_grow_;
  std::optional<Ring> next_outbox_;  // Set from a request until its answer is used.
  uint32_t request_due_ = 0;
  std::optional<RingAddress> answer_;
  std::vector<OldOutbox> old_outboxes_;

  std::optional<Pinned> reserved_block_;
  std::deque<Loan> loans_;
  size_t lent_bytes_ = 0;

  Ring inbox_;
  std::vector<NextInbox> next_inboxes_;
  bool answer_due_ = false;
  ReaderCredits returns_{RingShape().bytes};
  uint64_t arrived_ = 0;
  Header header_{};
  Message message_{};
  bool has_message_ = false;
  bool is_on_gpu_ = false;  // Whether `fetch_to_device` has finished with the message.
  Reference reference_{};
  std::optional<Pinned> landing_;  // Set once the reads have been posted.

  std::unique_ptr<GpuPath> gpu_;
  std::vector<Rail> rails_;  // Last, so that the devices stop before any memory goes.
};

class VerbsTransport final : public Transport {
 public:
  explicit VerbsTransport(const ModuleContext& context) {
    const VerbsSettings settings = VerbsSettings::from(context);
    std::vector<Port> ports = list_ports();
    choose_ports(ports, settings);
    for (std::vector<Port>& group : port_groups(chosen_ports(ports, settings))) {
      fabrics_.push_back(std::make_shared<Fabric>(context, std::move(group)));
    }
  }

  // Both ends take the same group, since on some networks a port reaches only its like.
  std::unique_ptr<TransportLink> connect(const LinkRequest& request) override {
    return std::make_unique<VerbsLink>(request, fabrics_[request.spread % fabrics_.size()]);
  }

 private:
  std::vector<std::shared_ptr<Fabric>> fabrics_;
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
