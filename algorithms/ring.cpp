// In each hop, every member passes one share to the next.
#include "algorithms/ring.hpp"

namespace tutti::algorithms {

// A share starts just after its owner, and gains a term at each member on its way home.
void ring_reduce_scatter(Builder& plan, const Team& ring) {
  const int next = ring[ring.me + 1].rank;
  const int previous = ring[ring.me - 1].rank;
  for (int hop = 1; hop < ring.size(); ++hop) {
    plan.send(ring[ring.me - hop].share, next);
    plan.reduce(ring[ring.me - hop - 1].share, {{.rank = previous, .terms = hop}, plan.own()});
  }
}

void ring_allgather(Builder& plan, const Team& ring) {
  const int next = ring[ring.me + 1].rank;
  const int previous = ring[ring.me - 1].rank;
  for (int hop = 1; hop < ring.size(); ++hop) {
    plan.send(ring[ring.me - hop + 1].share, next);
    plan.receive(ring[ring.me - hop].share, previous);
  }
}

// Two tiles go round at once, so a link carries one while the other is being added.
void ring_allreduce(Builder& plan, const Team& ring) {
  plan.reserve(2 * ring.members.size());
  ring_reduce_scatter(plan, ring);
  plan.next_stage();
  ring_allgather(plan, ring);
  plan.interleave_stages();
}

}  // namespace tutti::algorithms
