#include "lib/os/descriptor.hpp"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <system_error>

namespace tutti {

std::atomic<int> fork_generation;

namespace {

struct OpenDescriptors {
  std::mutex mutex;  // Held across a fork.
  std::vector<bool> is_open;

  void close_in_child() {
    for (size_t number = 0; number < is_open.size(); ++number) {
      if (is_open[number]) close(static_cast<int>(number));
    }
    is_open.clear();
    ++fork_generation;
    mutex.unlock();
  }
};

OpenDescriptors& open_descriptors() {
  static auto* const all = [] {
    auto* fresh = new OpenDescriptors;
    pthread_atfork([] { open_descriptors().mutex.lock(); },
                   [] { open_descriptors().mutex.unlock(); },
                   [] { open_descriptors().close_in_child(); });
    return fresh;
  }();
  return *all;
}

}  // namespace

void watch_forks() { open_descriptors(); }

SystemFailure system_failure(std::string_view what) {
  const int error = errno;
  std::string text = fmt::format("cannot {}: {}", what, std::generic_category().message(error));
  if (rlimit limit{}; error == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    text += fmt::format(
        "; the limit is {} (ulimit -n), and each communicator needs up to 8 descriptors and 2 more "
        "for each rank in another process, so raise it",
        limit.rlim_cur);
  }
  if (error == ETOOMANYREFS) {
    text +=
        "; this user's processes have more descriptors in flight than ulimit -n allows, so raise "
        "it";
  }
  if (error == EFBIG) text += "; raise the limit on a file's size (ulimit -f)";
  return {error, text};
}

Descriptor::Descriptor(const std::function<int()>& open) {
  std::vector<Descriptor> opened = open_several([&] {
    const int number = open();
    return number < 0 ? std::vector<int>{} : std::vector{number};
  });
  if (!opened.empty()) swap(opened.front());
}

std::vector<Descriptor> Descriptor::open_several(const std::function<std::vector<int>()>& open) {
  OpenDescriptors& all = open_descriptors();
  std::vector<Descriptor> opened;
  const std::lock_guard lock(all.mutex);
  for (const size_t number : open()) {
    if (number >= all.is_open.size()) all.is_open.resize(2 * number + 1);
    all.is_open[number] = true;
    opened.emplace_back().number_ = static_cast<int>(number);
    opened.back().generation_ = fork_generation;
  }
  return opened;
}

Descriptor::~Descriptor() {
  if (number_ < 0 || generation_ != fork_generation) return;
  OpenDescriptors& all = open_descriptors();
  const int error = errno;
  const std::lock_guard lock(all.mutex);
  all.is_open[number_] = false;
  close(number_);
  errno = error;
}

Doorbell::Doorbell() : event_([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); }) {
  if (!event_) throw system_failure("create an eventfd");
}

void Doorbell::ring() const { eventfd_write(event_.get(), 1); }

void Doorbell::clear() const {
  eventfd_t rings = 0;
  eventfd_read(event_.get(), &rings);
}

}  // namespace tutti
