// The few pieces of Linux that the launcher and its agents share: descriptors, signals, waiting.
#pragma once

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <chrono>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tutti::run {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
constexpr Deadline never = Deadline::max();

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (*this) close(number_);
  }
  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_ = -1;
};

// Returns `result`, or throws errno's text after `action` if it is negative.
int check(int result, std::string_view action);

struct Pipe {
  Descriptor reader, writer;
};
Pipe make_pipe();
void make_nonblocking(const Descriptor& descriptor);

// One read: nothing at the end of the input or on an error, and empty if it would block.
std::optional<std::string> read_some(int descriptor);
// One write, which removes what it wrote from `bytes`. False on an error.
bool write_some(int descriptor, std::string& bytes);

// Delivers these signals through a descriptor, and turns SIGPIPE into an error of write.
Descriptor catch_signals(std::span<const int> signals);
std::optional<signalfd_siginfo> next_signal(const Descriptor& signals);

// One iteration of an event loop.
class Poller {
 public:
  void watch(int descriptor, short events, std::function<void()> on_ready);
  void wait_until(Deadline deadline);

 private:
  std::vector<pollfd> descriptors_;
  std::vector<std::function<void()>> handlers_;
};

}  // namespace tutti::run
