// A library for LD_PRELOAD that gives Soft-RoCE the one call that it lacks for GPUDirect. A memfd
// stands for the dma-buf, and the device knows its bytes by the addresses that the caller names.
#include <infiniband/verbs.h>
#include <sys/mman.h>

#include <cerrno>

// A mapping that runs past the end of the file, or whose page offset differs from that of `iova`,
// cannot be registered. A real dma-buf is refused in the same cases.
[[gnu::visibility("default")]] ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length,
                                                         uint64_t iova, int fd, int access) {
  constexpr int supported = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                            IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                            IBV_ACCESS_RELAXED_ORDERING;
  if ((access & ~supported) != 0) {
    errno = EINVAL;
    return nullptr;
  }
  void* const file = mmap(nullptr, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (file == MAP_FAILED) return nullptr;
  ibv_mr* const region =
      ibv_reg_mr_iova2(pd, static_cast<char*>(file) + offset, length, iova, access);
  // The region has pinned the pages, so it needs the mapping no longer.
  const int error = errno;
  munmap(file, offset + length);
  errno = error;
  return region;
}
