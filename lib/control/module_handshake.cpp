#include "lib/control/module_handshake.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "lib/os/log.hpp"
#include "lib/os/socket.hpp"

namespace tutti {
namespace {

struct NoteHeader {
  uint32_t good;
  uint32_t size;
};

constexpr size_t max_note_bytes = 64 << 10;
// Small and large messages take different ways, and only full packets show a wrong MTU.
constexpr std::array<size_t, 2> sample_sizes{8, 32 << 10};

std::vector<std::byte> sample(size_t index) {
  std::vector<std::byte> bytes(sample_sizes.at(index));
  for (size_t at = 0; at < bytes.size(); ++at) bytes[at] = std::byte(at % 251 + 1);
  return bytes;
}

Failure peer_lost() { return {TUTTI_PEER_LOST, "the peer left while a link was being made"}; }

}  // namespace

ModuleHandshake::ModuleHandshake(int socket, Opener open, double timeout, std::string who)
    : socket_(socket), open_(std::move(open)), timeout_(timeout), who_(std::move(who)), events_([] {
        return epoll_create1(EPOLL_CLOEXEC);
      }) {
  if (!events_) throw system_failure("create an epoll");
}

bool ModuleHandshake::advance(double time) {
  std::vector<pollfd> entries;
  for (;;) {
    // The link is driven until both ends are done with the test, since either may need the other.
    if (armed_) link_->disarm(true);
    armed_ = round_ == Round::test && !link_->closed();
    if (armed_) link_->arm(!mine_, entries);
    if (!theirs_) theirs_ = read();
    if (!mine_) {
      mine_ = take_own_turn(time);
      if (mine_) write(*mine_);
    }
    if (!unwritten_.empty()) {
      const auto written = write_some(socket_, std::as_bytes(std::span(unwritten_)));
      if (!written) throw peer_lost();
      unwritten_.erase(0, *written);
    }
    if (!mine_ || !theirs_ || !unwritten_.empty()) break;

    if (!mine_->good || !theirs_->good) {
      problem_ = printable(mine_->good ? theirs_->text : mine_->text);
      link_.reset();
      return true;
    }
    if (round_ == Round::test) {
      if (armed_) link_->disarm(true);
      return true;
    }
    peer_address_ = std::move(theirs_->text);
    mine_ = theirs_ = std::nullopt;
    round_ = Round(int(round_) + 1);
    deadline_ = time + timeout_;
  }
  if (armed_ && link_->closed()) entries.clear();  // A broken link may have closed them.
  const int events = (theirs_ ? 0 : POLLIN) | (unwritten_.empty() ? 0 : POLLOUT);
  entries.push_back({socket_, static_cast<short>(events), 0});
  wait_for(entries);
  return false;
}

std::optional<ModuleHandshake::Note> ModuleHandshake::take_own_turn(double time) {
  try {
    if (round_ == Round::address) {
      link_ = open_();
      return Note{true, link_->address()};
    }
    if (round_ == Round::join) {
      link_->join(peer_address_);
      return Note{true};
    }
    if (theirs_ && !theirs_->good) return Note{true};
    if (test_path()) return Note{true};
    if (time < deadline_) return std::nullopt;
    throw std::runtime_error(fmt::format("a test message did not pass within {} s", timeout_));
  } catch (const std::exception& error) {
    return Note{false, fmt::format("{}: {}", who_, error.what())};
  }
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

void ModuleHandshake::write(const Note& note) {
  const NoteHeader header{note.good, static_cast<uint32_t>(note.text.size())};
  unwritten_.assign(reinterpret_cast<const char*>(&header), sizeof header).append(note.text);
}

// Reads no byte beyond the note, since what follows may belong to another transport.
std::optional<ModuleHandshake::Note> ModuleHandshake::read() {
  for (;;) {
    NoteHeader header{};
    const size_t have = partly_read_.size();
    if (have >= sizeof header) std::memcpy(&header, partly_read_.data(), sizeof header);
    if (header.size > max_note_bytes) {
      throw Failure(TUTTI_SYSTEM_ERROR, "a peer sent a transport's address that is too long");
    }
    if (have == sizeof header + header.size) {
      return Note{header.good != 0, std::exchange(partly_read_, {}).substr(sizeof header)};
    }
    partly_read_.resize(sizeof header + header.size);
    const auto got =
        read_some(socket_, std::as_writable_bytes(std::span(partly_read_).subspan(have)));
    if (!got) throw peer_lost();
    partly_read_.resize(have + *got);
    if (*got == 0) return std::nullopt;
  }
}

// A later entry for a descriptor replaces an earlier one. Epoll's bits are the same as poll's.
void ModuleHandshake::wait_for(std::span<const pollfd> entries) {
  for (const int number : std::exchange(watched_, {})) {
    epoll_ctl(events_.get(), EPOLL_CTL_DEL, number, nullptr);
  }
  for (const pollfd& entry : entries) {
    if (entry.fd < 0) continue;  // As in poll.
    const bool known = std::ranges::count(watched_, entry.fd) > 0;
    epoll_event event{static_cast<uint32_t>(entry.events)};
    if (epoll_ctl(events_.get(), known ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, entry.fd, &event) != 0) {
      throw system_failure("wait for a link");
    }
    watched_.push_back(entry.fd);
  }
}

}  // namespace tutti
