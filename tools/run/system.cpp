// Descriptors, signals and waiting.
#include "tools/run/system.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <system_error>

namespace tutti::run {

int check(int result, std::string_view action) {
  const int error = errno;
  if (result < 0) throw std::system_error(error, std::generic_category(), std::string(action));
  return result;
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  check(pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe (each rank needs two; see ulimit -n)");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

void make_nonblocking(const Descriptor& descriptor) {
  check(fcntl(descriptor.get(), F_SETFL, O_NONBLOCK), "fcntl");
}

std::optional<std::string> read_some(int descriptor) {
  std::array<char, 65536> buffer;
  const ssize_t size = read(descriptor, buffer.data(), buffer.size());
  if (size > 0) return std::string(buffer.data(), size);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::string();
  return std::nullopt;
}

bool write_some(int descriptor, std::string& bytes) {
  const ssize_t size = write(descriptor, bytes.data(), bytes.size());
  if (size < 0) return errno == EAGAIN || errno == EINTR;
  bytes.erase(0, size);
  return true;
}

Descriptor catch_signals(std::span<const int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  Descriptor descriptor(check(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd"));
  sigaddset(&set, SIGPIPE);
  sigprocmask(SIG_BLOCK, &set, nullptr);
  // If the parent left SIGCHLD ignored, the kernel would discard the children's statuses.
  std::signal(SIGCHLD, SIG_DFL);
  return descriptor;
}

std::optional<signalfd_siginfo> next_signal(const Descriptor& signals) {
  signalfd_siginfo info{};
  if (read(signals.get(), &info, sizeof info) != sizeof info) return std::nullopt;
  return info;
}

void Poller::watch(int descriptor, short events, std::function<void()> on_ready) {
  descriptors_.push_back({descriptor, events, 0});
  handlers_.push_back(std::move(on_ready));
}

void Poller::wait_until(Deadline deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  const int timeout = std::clamp<int64_t>(left.count(), 0, 3'600'000);
  const int ready = poll(descriptors_.data(), descriptors_.size(), timeout);
  if (ready < 0 && errno == EINTR) return;
  check(ready, "poll");
  for (size_t i = 0; i < descriptors_.size(); ++i) {
    if (descriptors_[i].revents != 0) handlers_[i]();
  }
}

}  // namespace tutti::run
