// Prices the patterns of traffic. It uses only arithmetic that IEEE 754 defines exactly, so ranks
// on different CPUs choose alike.
#include "algorithms/model.hpp"

#include <algorithm>
#include <bit>

#include "algorithms/halving.hpp"

namespace tutti::algorithms {

Model::Model(const Layout& agreed, const Shape& shape, size_t bytes, int partial_ratio,
             double delay)
    : layout(agreed),
      n(agreed.size),
      ratio(shape.has_partials ? partial_ratio : 1),
      network_(agreed.cluster.costs.network),
      bytes_(static_cast<double>(bytes)) {
  network_.latency = std::max(network_.latency, delay);
  const size_t slice = slice_bytes(shape) / static_cast<size_t>(ratio);
  const size_t tiles = bytes == 0 ? 1 : (bytes - 1) / (slice * shape.blocks) + 1;
  tiles_ = static_cast<double>(tiles);
  const size_t groups = (tiles - 1) / shape.depth + 1;
  groups_ = static_cast<double>(groups);
  const Cluster& cluster = layout.cluster;
  turn_ = cluster.oversubscription > 1 ? cluster.oversubscription * cluster.costs.turn : 0;
}

TeamModel Model::all() const {
  if (layout.hosts() == 1) return local();
  const double neighbours = layout.largest_host;
  return {.model = *this,
          .link = network_,
          .size = layout.size,
          .crossing = (n - neighbours) / (n - 1),
          .ranks_per_nic = neighbours};
}

TeamModel Model::ring() const {
  TeamModel team = all();
  if (layout.hosts() == 1) return team;
  team.crossing = team.ranks_per_nic = 1;
  // A block's way round leaves each host once.
  const double remote = layout.hosts() / n;
  team.link.latency = remote * team.link.latency + (1 - remote) * layout.local_link.latency;
  return team;
}

TeamModel Model::local() const {
  return {*this, layout.local_link, layout.largest_host, layout.hosts(),
          layout.cluster.shared_memory};
}

TeamModel Model::across(int teams) const {
  return {.model = *this,
          .link = network_,
          .size = layout.hosts(),
          .teams = teams,
          .crossing = 1,
          .ranks_per_nic = static_cast<double>(teams),
          .has_inputs = layout.largest_host == 1};
}

TeamModel Model::tier(int level) const {
  if (level == host_tier) return across();
  const Tier& tier = layout.tiers[level];
  return {.model = *this,
          .link = tier.link,
          .size = tier.widest,
          .teams = tier.teams,
          .shared_memory = layout.cluster.shared_memory,
          .has_inputs = tier.count() == layout.size};
}

Price Model::binomial(Payload payload) const {
  Price price;
  for (int level = 0; level < tier_count; ++level) {
    const TeamModel team = tier(level);
    price = price + team.binomial(payload == Payload::sums ? team.width(team.rounds()) : 1);
  }
  return price;
}

Price Model::binomial_gather() const {
  Price price;
  for (int level = 0; level < tier_count; ++level) {
    const TeamModel team = tier(level);
    if (team.size == 1) continue;
    const double gathered = (team.size - 1.0) / team.size / team.teams;
    price = price + team.binomial(gathered / team.rounds());
  }
  return price + copy(0.5);
}

Price Model::pipeline(Payload payload, int arity, int trees) const {
  Price price;
  for (int level = 0; level < tier_count; ++level) {
    const TeamModel team = tier(level);
    // The busiest member gets partial sums, unless all the others are its children.
    const double sums = team.size <= arity + 1 ? team.width(1) : ratio;
    price = price + team.pipeline(arity, (payload == Payload::sums ? sums : 1) / trees, trees);
  }
  return price;
}

Price Model::add(double part) const {
  return {.path = part * ratio * bytes_ / layout.cluster.costs.reduce};
}

Price Model::copy(double part) const {
  const double seconds = part * bytes_ / layout.cluster.costs.copy;
  return {.path = seconds, .total = n * seconds};
}

bool Model::stays_in_cache() const {
  return layout.hosts() == 1 && (bytes_ <= cached_bytes || !layout.cluster.shared_memory);
}

Price Model::in_lockstep(Price price, int in_flight) const {
  price.waiting *= 1 + (groups_ - 1) / in_flight;
  return price;
}

double Model::seconds(const Price& price) const {
  double work = price.path;
  if (layout.cluster.oversubscription > 1) {
    // Graham's bound: while the work on the path is done, the other cores may have none.
    const double cores = std::max(1.0, n / layout.cluster.oversubscription);
    work = std::max(work, price.path + (price.total - price.path) / cores);
  }
  // The two never overlap fully. Counting a little of the lesser also prefers the plan that would
  // gain most from a network that is faster than assumed.
  constexpr double unhidden = 0.05;
  return price.waiting + std::max(work, price.wire) + unhidden * std::min(work, price.wire);
}

TeamModel::Message TeamModel::message(double part) const {
  const double bytes = part * model.bytes_;
  const double speed =
      crossing > 0 ? model.layout.cluster.costs.loopback.bandwidth : link.bandwidth;
  const double copy = bytes / (2 * speed);
  return {.waiting = size > 1 ? link.latency + model.turn_ : 0,
          .send = model.tiles_ * link.send + copy,
          .resend = model.tiles_ * link.send + (shared_memory ? 0 : copy),
          .receive = model.tiles_ * link.receive + copy,
          .wire = crossing * bytes / link.bandwidth};
}

int TeamModel::rounds() const { return static_cast<int>(std::bit_width(size - 1U)); }

double TeamModel::width(int hops) const {
  return has_inputs && hops > 0 ? (1 + (hops - 1) * model.ratio) / hops : model.ratio;
}

Price TeamModel::exchange(double peers, double part) const {
  const Message m = message(part);
  const double work = peers * (m.send + m.receive);
  return {m.waiting, work, teams * size * work, ranks_per_nic * peers * m.wire};
}

Price TeamModel::allgather(double part) const {
  if (size == 1) return {};
  const Message m = message(part);
  const double work = m.send + (size - 2) * m.resend + (size - 1) * m.receive;
  return {m.waiting, work, teams * size * work, ranks_per_nic * (size - 1) * m.wire};
}

// The other members work in parallel, and overlap with the root on all but one tile.
Price TeamModel::rooted(const Message& m, double root, double other) const {
  if (size == 1) return {};
  return {m.waiting, root + other / model.tiles_, teams * (root + (size - 1) * other),
          (size - 1) * m.wire};
}

Price TeamModel::gather(double part) const {
  const Message m = message(part);
  return rooted(m, (size - 1) * m.receive, m.send);
}

Price TeamModel::scatter(double part) const {
  const Message m = message(part);
  return rooted(m, (size - 1) * m.send, m.receive);
}

Price TeamModel::broadcast(double part) const {
  const Message m = message(part);
  return rooted(m, m.send + (size - 2) * m.resend, m.receive);
}

Price TeamModel::doubling(double volume) const {
  if (size == 1) return {};
  Price price = rounds() * exchange(1, volume / rounds());
  const double unevenness = static_cast<double>(max_partners(size)) / rounds();
  price.path *= unevenness;
  price.wire *= unevenness;
  return price;
}

Price TeamModel::binomial(double part) const {
  if (size == 1) return {};
  const Message m = message(part);
  const double hop = m.send + m.receive;
  return {rounds() * m.waiting, rounds() * hop, teams * (size - 1) * hop,
          rounds() * ranks_per_nic * m.wire};
}

// The busiest member sets the pace, and the first tile pays for each level on its way.
Price TeamModel::pipeline(int arity, double part, int trees) const {
  if (size == 1) return {};
  const Message m = message(part);
  const int children = std::min(arity, size - 1);
  const int depth = arity == 1 ? size - 1 : static_cast<int>(std::bit_width(size / 2U));
  const double filling = (depth - 1) / model.tiles_;
  const double work = children * m.send + trees * m.receive;
  return {depth * m.waiting, work * (1 + filling),
          trees * teams * (size - 1) * (m.send + m.receive),
          std::max(children, trees) * m.wire * (1 + filling)};
}

}  // namespace tutti::algorithms
