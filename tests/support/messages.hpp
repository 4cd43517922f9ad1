// Point-to-point messages of seeded bytes, which their receiver can check.
#pragma once

#include "tests/support/trial.hpp"

namespace tutti::testing {

struct Message {
  int peer;
  uint64_t tag;
  size_t size;
  int seed = 0;
  Memory memory = Memory::heap;
};

// The constructors of Send and Receive post the operation, and finish() waits for it.
class Send {
 public:
  Send(const Rank& me, const Message& message, const tutti_options* options = nullptr)
      : in_(message.size, message.memory) {
    fill(in_.bytes(), random_bytes(message.seed));
    RANK_OK(tutti_send(me.comm, in_.data(), message.size, TUTTI_UINT8, message.peer, message.tag,
                       options, &work_));
  }

  tutti_status finish() { return testing::finish(work_); }

 private:
  Buffer in_;
  tutti_work* work_ = nullptr;
};

class Receive {
 public:
  Receive(const Rank& me, const Message& message, const tutti_options* options = nullptr)
      : message_(message), out_(message.size, message.memory) {
    RANK_OK(tutti_recv(me.comm, out_.data(), message.size, TUTTI_UINT8, message.peer, message.tag,
                       options, &work_));
  }

  tutti_status finish() {
    const tutti_status status = testing::finish(work_);
    RANK_CHECK(out_.guards_intact());
    RANK_CHECK(status != TUTTI_OK || holds(out_.bytes(), random_bytes(message_.seed)),
               "{} bytes from rank {} with tag {} and seed {}", message_.size, message_.peer,
               message_.tag, message_.seed);
    return status;
  }

 private:
  Message message_;
  Buffer out_;
  tutti_work* work_ = nullptr;
};

inline void send(const Rank& me, const Message& message) { RANK_OK(Send(me, message).finish()); }
inline void receive(const Rank& me, const Message& message) {
  RANK_OK(Receive(me, message).finish());
}

}  // namespace tutti::testing
