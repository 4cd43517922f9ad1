#include "lib/os/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace tutti {
namespace {

// A socket message with room for descriptors.
class FileMessage {
 public:
  FileMessage(std::span<const std::byte> bytes, size_t files)
      : part_{const_cast<std::byte*>(bytes.data()), bytes.size()},
        control_(CMSG_SPACE(files * sizeof(int))),
        message_{nullptr, 0, &part_, 1, control_.data(), control_.size(), 0} {}

  msghdr* get() { return &message_; }

 private:
  iovec part_;
  std::vector<char> control_;
  msghdr message_;
};

}  // namespace

Descriptor create_memory_file(const char* name, size_t size) {
  Descriptor file([&] { return memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!file || !resize_memory_file(file, size)) return {};
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) return {};
  return file;
}

// The limit on a file's size holds for a memfd too, and ftruncate would kill the process for it.
bool resize_memory_file(const Descriptor& file, size_t size) {
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
    errno = EFBIG;
    return false;
  }
  return ftruncate(file.get(), static_cast<off_t>(size)) == 0;
}

size_t size_of_file(const Descriptor& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) throw system_failure("inspect shared memory");
  return status.st_size;
}

Mapping::Mapping(const Descriptor& file, size_t offset, size_t size, bool writable) : size_(size) {
  const int access = writable ? PROT_READ | PROT_WRITE : PROT_READ;
  const int kind = file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void* data = mmap(nullptr, size, access, kind, file.get(), static_cast<off_t>(offset));
  if (data == MAP_FAILED) throw system_failure("map memory");
  data_ = static_cast<std::byte*>(data);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

void Mapping::keep_from_children(bool kept) {
  madvise(data_, size_, kept ? MADV_DONTFORK : MADV_DOFORK);
}

void Mapping::replace_pages(std::unique_ptr<Mapping> other) {
  if (other && mremap(other->data_, size_, size_, MREMAP_MAYMOVE | MREMAP_FIXED, data_) == data_) {
    other->data_ = nullptr;
    return;
  }
  constexpr int reserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
  if (mmap(data_, size_, PROT_NONE, reserved, -1, 0) != data_) mprotect(data_, size_, PROT_NONE);
}

void Mapping::grow(size_t size) {
  void* data = mremap(data_, size_, size, MREMAP_MAYMOVE);
  if (data == MAP_FAILED) throw system_failure("map a peer's memory");
  data_ = static_cast<std::byte*>(data);
  size_ = size;
}

void send_files(int socket, std::span<const std::byte> bytes, std::span<const int> files) {
  FileMessage message(bytes, files.size());
  cmsghdr* control = CMSG_FIRSTHDR(message.get());
  *control = {CMSG_LEN(files.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(control), files.data(), files.size_bytes());
  if (sendmsg(socket, message.get(), MSG_NOSIGNAL) >= 0 || errno == EPIPE) return;
  throw system_failure("hand shared memory to a peer");
}

// A read drops the descriptors for which the process has no room. So this peeks, and takes the
// message off the socket only when it has them all.
std::vector<Descriptor> receive_files(int socket, std::span<std::byte> bytes, size_t count) {
  FileMessage message(bytes, count);
  ssize_t received = 0;
  std::vector<Descriptor> files = Descriptor::open_several([&] {
    received = recvmsg(socket, message.get(), MSG_CMSG_CLOEXEC | MSG_PEEK);
    const cmsghdr* control = received > 0 ? CMSG_FIRSTHDR(message.get()) : nullptr;
    if (control == nullptr || control->cmsg_type != SCM_RIGHTS) return std::vector<int>{};
    std::vector<int> numbers((control->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(control), numbers.size() * sizeof(int));
    return numbers;
  });
  if (received < 0 && errno == EAGAIN) return {};
  if (received > 0 && (message.get()->msg_flags & MSG_CTRUNC) != 0 && files.size() < count) {
    errno = EMFILE;
    throw system_failure("take shared memory from a peer");
  }
  if (received != std::ssize(bytes) || files.size() != count) {
    throw Failure(TUTTI_PEER_LOST, "the peer did not hand over its shared memory");
  }
  if (recv(socket, bytes.data(), bytes.size(), 0) != received) {
    throw system_failure("take shared memory from a peer");
  }
  return files;
}

}  // namespace tutti
