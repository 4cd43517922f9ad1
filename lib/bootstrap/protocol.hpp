// The bootstrap protocol. Every rank but 0 is a client of rank 0, the root. In each of three rounds
// every client sends the root one message, and the root answers when it has them all. Both sides
// run on the thread that called init.
#pragma once

#include "lib/bootstrap/card_tree.hpp"
#include "lib/bootstrap/root_address.hpp"

namespace tutti {

// A client's message in the first round.
struct Hello {
  // These two are the first fields in every version.
  uint32_t version = wire_version;
  int32_t rank = 0;
  int32_t size = 0;
  std::vector<std::string> settings;
  uint64_t host = 0;
  std::string host_name;
  int32_t process = 0;
  double timeout = 0;
  uint64_t nonce = 0;
  std::vector<std::string> job_ids;

  [[nodiscard]] std::string describe() const { return describe_rank(rank, "", host_name, process); }
  auto fields() {
    return std::tie(version, rank, size, settings, host, host_name, process, timeout, nonce,
                    job_ids);
  }
};

// The root's answer to it.
struct JobInfo {
  uint64_t id = 0;
  uint64_t root_host = 0;
  bool one_host = true;
  // In a job on several hosts, the two ends of a connection that has worked between hosts: an
  // address of this rank's host, and one of rank 0's. On rank 0's host they are the same.
  Address own_address;
  Address root_address;
  double round_trip = 0;  // In seconds, to rank 0's host. Each client fills in its own.

  auto fields() { return std::tie(id, root_host, one_host, own_address, root_address); }
};

class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  // Round 1 returns when all ranks have come, and agree on the size and the shared settings.
  virtual JobInfo gather() = 0;
  // In round 2 the root collects the cards, and gives each client the card of its parent in the
  // tree.
  virtual std::vector<Card> exchange_cards(const Card& mine, CardTree& tree) = 0;
  // Round 3 returns when all ranks can be dialled.
  virtual void barrier(const CardTree& tree) = 0;
  // Tells the other ranks why this rank's init has failed, unless the failure came from them.
  virtual void abort(const Failure& failure) = 0;
};

// Thrown by a client's `gather` when there is a newer route than the one that it is trying.
struct Superseded {};

std::unique_ptr<Bootstrap> make_root(Descriptor listener, Key key, Hello hello,
                                     InitDeadline& deadline);
// A client tries for `silence` seconds to reach its parent in the tree.
std::unique_ptr<Bootstrap> make_client(RootAddress root, Key key, Hello hello,
                                       InitDeadline& deadline, double silence);

// Every message after a Hello, in either direction: the round's content, or else a failure. The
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

// Throws the failure, if the message holds one.
template <class Content>
Content decode_message(const Bytes& bytes) {
  const auto head = decode<BootstrapMessage<Empty>>(bytes);
  if (head.status != TUTTI_OK) throw Failure(head.status, head.failure);
  return decode<BootstrapMessage<Content>>(bytes).content;
}

}  // namespace tutti
