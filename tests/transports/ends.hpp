// Runs a function at both ends of some links, in two processes or in two threads, and drives a link
// as the transport interface asks its callers to.
#pragma once

#include <tutti/module.hpp>

#include <functional>

#include "tests/support/job.hpp"
#include "transports/shm/shm.hpp"

namespace tutti::testing {

// Gives a link that is ready for use.
using LinkMaker = std::function<std::unique_ptr<Link>(const LinkRequest& request)>;

// A transport in one of its configurations.
struct Subject {
  std::string name;
  std::function<LinkMaker()> start;
  bool unix_sockets = false;
  int connections = 1;
  // If set, threads are linked through shared memory with no socket, as the library links them.
  std::optional<ShmOptions> shm;
  size_t flight_bytes = 0;
};

LinkMaker link_maker_of(std::shared_ptr<Transport> built_in);
LinkMaker link_maker_with_tls();
LinkMaker link_maker_of_module(std::shared_ptr<Transport> module);
// Loads a module by its name or path, which must happen before the forks.
Subject module_subject(const char* name, size_t flight_bytes);

// The kinds of Lending, and one more.
enum class Way : uint8_t { copy, lend, reserve };

// Bytes that follow from their seed, so that a reader can tell which message it has.
std::vector<std::byte> pattern(uint64_t seed, size_t size);

class End {
 public:
  // Connects a link over each set of sockets, all from one transport.
  End(Rank& rank, const Subject& subject, std::vector<std::vector<Descriptor>> sockets,
      uint32_t window);
  // The same over streams within this process.
  End(Rank& rank, const ShmOptions& options, std::vector<ByteStream> streams);

  [[nodiscard]] bool first() const { return me.rank == 0; }
  [[nodiscard]] Link& link(size_t index = 0) const { return *links_.at(index); }
  // Moves the last link to an End of its own, which another thread can drive.
  std::unique_ptr<End> take_link();
  // Destroys the links and closes their sockets.
  void close();

  // Sleeps until `ready`, and fails if no link wakes it. Returns false if one has closed instead.
  bool sleep_until(bool receiving, const std::function<bool()>& ready) const;
  // After `has_room`. Bytes that were sent by copy are spoilt at once.
  void put(size_t index, uint64_t signature, std::span<std::byte> bytes, Way way) const;
  // Sends pattern(signature, size), and waits until the link is no longer busy.
  void send(uint64_t signature, size_t size, Way way = Way::copy, size_t index = 0) const;
  // The bytes of the link's oldest message, or null while they are not all there.
  const std::byte* try_read(size_t index, std::byte* target) const;
  // The link's oldest message, at `data`, must be pattern(signature, size). Releases it.
  void check_and_release(size_t index, const std::byte* data, uint64_t signature,
                         size_t size) const;
  void receive(uint64_t signature, size_t size, size_t index = 0) const;
  void finish_sending() const;

  Rank& me;

 private:
  explicit End(Rank& rank) : me(rank) {}

  std::vector<std::vector<Descriptor>> sockets_;
  std::vector<ByteStream> streams_;
  std::shared_ptr<const Doorbell> doorbell_ = std::make_shared<Doorbell>();
  std::vector<std::unique_ptr<Link>> links_;
};

struct Scene {
  Subject subject;
  bool threads = false;
  int links = 1;
  uint32_t window = 1;  // For the links over sockets.
};

std::unique_ptr<Job> start_ends(const Scene& scene, const std::function<void(End&)>& body);
inline void run_ends(const Scene& scene, const std::function<void(End&)>& body) {
  start_ends(scene, body)->finish();
}

}  // namespace tutti::testing
