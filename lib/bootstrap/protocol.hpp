// The meeting of a job's ranks at rank 0, on their callers' threads. In each of three rounds every
// guest tells rank 0 one thing, and rank 0 answers when it has heard them all.
#pragma once

#include <memory>

#include "lib/bootstrap/card_tree.hpp"
#include "lib/bootstrap/root_address.hpp"
#include "lib/control/protocol.hpp"
#include "lib/control/roster.hpp"

namespace tutti {

struct Hello {
  // These two come first in every version.
  uint32_t version = wire_version;
  int32_t rank = 0;
  int32_t size = 0;
  std::vector<std::string> settings;
  uint64_t host = 0;
  std::string host_name;
  int32_t process = 0;
  double timeout = 0;
  uint64_t nonce = 0;

  // Such as "rank 2 (host node7, pid 4711)".
  [[nodiscard]] std::string describe() const;
  auto fields() {
    return std::tie(version, rank, size, settings, host, host_name, process, timeout, nonce);
  }
};

struct JobInfo {
  uint64_t job = 0;
  uint64_t root_host = 0;
  bool one_host = true;
  // In a job on several hosts, the two ends of a connection that has worked between them: an
  // address of this rank's host, and one of rank 0's. On rank 0's host they are the same.
  Address own_address;
  Address root_address;

  auto fields() { return std::tie(job, root_host, one_host, own_address, root_address); }
};

class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  // Until all have come, and agree on the size and the settings.
  virtual JobInfo gather() = 0;
  // Rank 0 collects the cards, and tells each guest that of its parent in the relay.
  virtual std::vector<Card> exchange(const Card& mine, CardTree& tree) = 0;
  // Until all are ready to be dialled.
  virtual void conclude(const CardTree& tree) = 0;
  // Tells the others why this rank's init has failed, unless they were the ones to tell it.
  virtual void abandon(const Failure& failure) = 0;
};

// Thrown by a guest's `gather` when its venue has been superseded.
struct Superseded {};

std::unique_ptr<Bootstrap> make_root(Descriptor listener, Key key, Hello hello,
                                     InitDeadline& deadline);
std::unique_ptr<Bootstrap> make_client(RootAddress root, Key key, Hello hello,
                                       InitDeadline& deadline);

// What travels after a hello, in either direction: the round's content, or else a failure. The
// first two fields are the same in every version.
template <class Content>
struct BootstrapMessage {
  tutti_status status = TUTTI_OK;
  std::string failure;
  Content content{};

  auto fields() { return std::tie(status, failure, content); }
};

struct Empty {
  static auto fields() { return std::tuple(); }
};

template <class Content>
Bytes encode_message(Content content) {
  return encode(BootstrapMessage<Content>{.content = std::move(content)});
}

inline Bytes encode_message(const Failure& failure) {
  return encode(BootstrapMessage<Empty>{failure.status(), failure.what()});
}

// Throws the failure, if the note holds one.
template <class Content>
Content decode_message(const Bytes& bytes) {
  const auto head = decode<BootstrapMessage<Empty>>(bytes);
  if (head.status != TUTTI_OK) throw Failure(head.status, head.failure);
  return decode<BootstrapMessage<Content>>(bytes).content;
}

}  // namespace tutti
