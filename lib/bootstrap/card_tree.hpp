// Passes the job's cards down a tree. Every rank needs them all, and if rank 0 alone sent them, its
// work would grow with the square of the number of ranks.
#pragma once

#include "lib/control/service.hpp"

namespace tutti {

// While it lives, the process's service answers this rank's children.
class CardTree {
 public:
  CardTree(Service& service, uint64_t job, const Key& key, int rank, int fan_out);
  CardTree(const CardTree&) = delete;
  CardTree& operator=(const CardTree&) = delete;
  ~CardTree();

  [[nodiscard]] int parent_of(int rank) const { return (rank - 1) / fan_out_; }
  // The parent answers as soon as it has cards to offer.
  [[nodiscard]] Dial ask_parent(Route route, size_t limit) const;
  void offer(Bytes cards);
  // Throws if the service could not take a child's connection.
  void check() const;

 private:
  class Parent;

  Service& service_;
  const int fan_out_;
  std::shared_ptr<Parent> parent_;
};

}  // namespace tutti
