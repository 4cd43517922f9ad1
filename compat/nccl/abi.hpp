// tutti's C ABI, loaded at its first use. A preload reaches every child process, and a dependency
// of this library would put the system's OpenSSL and libstdc++ ahead of those that a program
// brings.
#pragma once

#include <dlfcn.h>
#include <tutti/tutti.h>

// clang-format off
#define TUTTI_ABI_FUNCTIONS(F)                                                                     \
  F(version) F(last_error) F(set_log_callback) F(unique_id_create)                                 \
  F(config_create) F(config_set) F(config_setting) F(config_set_interrupt) F(config_destroy)       \
  F(comm_init) F(comm_init_all) F(comm_split) F(comm_shrink_to) F(comm_rank) F(comm_size)          \
  F(comm_status) F(comm_abort) F(comm_destroy)                                                     \
  F(mem_alloc) F(mem_free) F(mem_register) F(mem_deregister)                                       \
  F(work_test) F(work_wait) F(work_release) F(batch_create) F(batch_post) F(batch_destroy)         \
  F(allreduce) F(reduce) F(reduce_scatter) F(broadcast) F(allgather) F(alltoall) F(gather)         \
  F(scatter) F(send) F(recv)
// clang-format on

namespace tutti::nccl {

// Here dlopen would be this library's own, which works only if it comes before the C library's.
inline void* load_library(const char* file) { return dlmopen(LM_ID_BASE, file, RTLD_NOW); }

struct Abi {
  static Abi load();

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TUTTI_ABI_MEMBER(name) decltype(&tutti_##name) name;
  TUTTI_ABI_FUNCTIONS(TUTTI_ABI_MEMBER)
#undef TUTTI_ABI_MEMBER
};

inline const Abi& abi() {
  static const Abi loaded = Abi::load();
  return loaded;
}

}  // namespace tutti::nccl
