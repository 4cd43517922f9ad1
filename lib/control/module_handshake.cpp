#include "lib/control/module_handshake.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <utility>

#include "lib/os/log.hpp"

namespace tutti {
namespace {

constexpr size_t max_round_bytes = 65 << 10;
// Small and large messages take different ways, and only full packets show a wrong MTU.
constexpr std::array<size_t, 2> sample_sizes{8, 32 << 10};

std::vector<std::byte> sample(size_t index) {
  std::vector<std::byte> bytes(sample_sizes.at(index));
  for (size_t at = 0; at < bytes.size(); ++at) bytes[at] = std::byte(at % 251 + 1);
  return bytes;
}

}  // namespace

ModuleHandshake::ModuleHandshake(ByteStream& socket, Connect connect, double timeout,
                                 std::string who)
    : socket_(socket),
      connect_(std::move(connect)),
      timeout_(timeout),
      who_(std::move(who)),
      events_([] { return epoll_create1(EPOLL_CLOEXEC); }) {
  if (!events_) throw system_failure("create an epoll");
  frames_.stream() = std::move(socket);
}

bool ModuleHandshake::advance(double time) {
  std::vector<pollfd> entries;
  for (;;) {
    // The link is driven until both ends are done with the test, since either may need the other.
    if (armed_) link_->disarm(true);
    armed_ = round_ == Round::test && !link_->closed();
    if (armed_) link_->arm(!mine_, entries);
    if (const auto frame = theirs_ ? std::nullopt : frames_.receive(max_round_bytes)) {
      theirs_ = decode<RoundResult>(frame->body);
    }
    if (!mine_) {
      mine_ = do_round(time);
      if (mine_) frames_.send(Frame({}, encode(*mine_)));
    }
    const bool is_written = frames_.flush();
    if (frames_.error() == EPROTO) throw Malformed();
    if (frames_.ended())
      throw Failure(TUTTI_PEER_LOST, "the peer left while a link was being made");
    if (!mine_ || !theirs_ || !is_written) {
      if (armed_ && link_->closed()) entries.clear();  // A broken link may have closed them.
      if (joining_) entries.push_back(joining_->done.entry());
      const int events = (theirs_ ? 0 : POLLIN) | (is_written ? 0 : POLLOUT);
      entries.push_back({frames_.socket().get(), static_cast<short>(events), 0});
      wait_for(entries);
      return false;
    }
    if (!mine_->is_good || !theirs_->is_good || round_ == Round::test) break;
    peer_address_ = std::move(theirs_->text);
    mine_ = theirs_ = std::nullopt;
    round_ = Round(int(round_) + 1);
    deadline_ = time + timeout_;
  }

  if (mine_->is_good && theirs_->is_good) {
    if (armed_) link_->disarm(true);
    link_->give_socket();
  } else {
    problem_ = printable(mine_->is_good ? theirs_->text : mine_->text);
    link_.reset();
  }
  socket_ = std::move(frames_.stream());
  return true;
}

// Returns nothing while this end's part of the round is still under way.
std::optional<ModuleHandshake::RoundResult> ModuleHandshake::do_round(double time) {
  try {
    if (round_ == Round::address) {
      link_ = connect_();
      return RoundResult{true, link_->address()};
    }
    if (theirs_ && !theirs_->is_good) {
      abandon_join();
      return RoundResult{true};
    }
    if (round_ == Round::join ? join() : test_path()) return RoundResult{true};
    // A module limits its own retries, and the call that needs the link has a timeout.
    if (joining_ || time < deadline_) return std::nullopt;
    throw std::runtime_error(fmt::format("a test message did not pass within {} s", timeout_));
  } catch (const std::exception& error) {
    abandon_join();
    return RoundResult{false, fmt::format("{}: {}", who_, error.what())};
  }
}

// A join may block for seconds, as ibv_modify_qp does on RoCE, and the service thread must keep
// answering its peers.
bool ModuleHandshake::join() {
  if (!joining_) {
    joining_ = std::make_shared<Joining>();
    joining_->link = std::move(link_);
    join_call_.emplace(
        "tutti-join",
        [its = joining_, address = peer_address_] { return its->link->join(address); },
        [its = joining_] { its->done.ring(); });
  }
  if (!join_call_->ends_within(0)) return false;
  const bool is_joined = join_call_->take();
  link_ = std::move(joining_->link);
  abandon_join();
  return is_joined;
}

// A join that is still under way ends by itself, and its thread destroys the link.
void ModuleHandshake::abandon_join() {
  join_call_.reset();
  joining_.reset();
}

bool ModuleHandshake::test_path() {
  while (samples_sent_ < sample_sizes.size() && link_->has_room(sample_sizes[samples_sent_])) {
    link_->send(samples_sent_, sample(samples_sent_), Lending::copy);
    ++samples_sent_;
  }
  for (; samples_received_ < sample_sizes.size(); ++samples_received_) {
    const Message* message = link_->peek();
    if (message == nullptr) break;
    const std::byte* data = message->data != nullptr ? message->data : link_->fetch(nullptr);
    if (data == nullptr) break;
    const bool same = std::ranges::equal(std::span(data, message->size), sample(samples_received_));
    if (!link_->release() || !same) throw std::runtime_error("a test message arrived damaged");
  }
  link_->flush();
  if (link_->closed()) {
    throw std::runtime_error(link_->why_closed().empty() ? "the link closed" : link_->why_closed());
  }
  return std::min(samples_sent_, samples_received_) == sample_sizes.size() && !link_->busy();
}

// A later entry for a descriptor replaces an earlier one. Epoll's bits are the same as poll's.
void ModuleHandshake::wait_for(std::span<const pollfd> entries) {
  for (const int number : std::exchange(watched_, {})) {
    epoll_ctl(events_.get(), EPOLL_CTL_DEL, number, nullptr);
  }
  for (const pollfd& entry : entries) {
    if (entry.fd < 0) continue;  // poll ignores these too.
    const bool known = std::ranges::count(watched_, entry.fd) > 0;
    epoll_event event{static_cast<uint32_t>(entry.events)};
    if (epoll_ctl(events_.get(), known ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, entry.fd, &event) != 0) {
      throw system_failure("wait for a link");
    }
    watched_.push_back(entry.fd);
  }
}

}  // namespace tutti
