#include "lib/gpu/board.hpp"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "lib/os/clock.hpp"

namespace tutti::device {
namespace {

// A forked child would keep the segment in being.
std::shared_ptr<Board> attach(int number) {
  void* start = shmat(number, nullptr, 0);
  if (reinterpret_cast<intptr_t>(start) == -1) return nullptr;
  madvise(start, sizeof(Board), MADV_DONTFORK);
  return {static_cast<Board*>(start), shmdt};
}

}  // namespace

void Board::announce() {
  ++news;
  syscall(SYS_futex, &news, FUTEX_WAKE, INT_MAX);
}

void Board::await_news(uint32_t seen, double seconds) {
  const int64_t nanoseconds = as_duration(seconds).count();
  const timespec limit{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &news, FUTEX_WAIT, seen, &limit);
}

std::shared_ptr<Board> create_board(uint64_t nonce, int& number) {
  number = shmget(IPC_PRIVATE, sizeof(Board), 0600);
  if (number < 0) return nullptr;
  std::shared_ptr<Board> board = attach(number);
  shmctl(number, IPC_RMID, nullptr);
  if (board) board->nonce = nonce;
  return board;
}

std::shared_ptr<Board> attach_board(int number, uint64_t nonce) {
  shmid_ds facts{};
  if (shmctl(number, IPC_STAT, &facts) != 0 || facts.shm_segsz != sizeof(Board)) return nullptr;
  std::shared_ptr<Board> board = attach(number);
  return board && board->nonce == nonce ? board : nullptr;
}

bool board_exists(int number) {
  shmid_ds facts{};
  return shmctl(number, IPC_STAT, &facts) == 0;
}

}  // namespace tutti::device
