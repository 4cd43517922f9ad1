// tutti_comm_create_group. The parent's other ranks take no part, so its collectives cannot be
// used. The members instead pass messages up and down a tree, whose nodes are positions in their
// list.
#include <fmt/format.h>

#include "lib/communicator/split.hpp"

namespace tutti {
namespace {

// What the members agree on: the first member's nonce, and the least of their silences.
struct GroupTerms {
  uint64_t nonce;
  double silence_in_shrink;
};

class MemberTree {
 public:
  // Messages carry `label`, so members whose labels differ get a mismatch.
  MemberTree(Communicator& parent, std::span<const int> ranks, uint64_t tag, std::string label)
      : parent_(parent),
        ranks_(ranks),
        position_(std::ranges::find(ranks, parent.rank()) - ranks.begin()),
        tag_(tag),
        label_(std::move(label)) {}

  // No member returns before all have called.
  GroupTerms agree(GroupTerms terms) const {
    const size_t first_child = std::min(position_ * fan_out + 1, ranks_.size());
    const auto children =
        ranks_.subspan(first_child, std::min(fan_out, ranks_.size() - first_child));
    for (const int child : children) {
      GroupTerms below{};
      transfer(Transfer::Kind::receive, child, below);
      terms.silence_in_shrink = std::min(terms.silence_in_shrink, below.silence_in_shrink);
    }
    if (position_ > 0) {
      transfer(Transfer::Kind::send, ranks_[(position_ - 1) / fan_out], terms);
      transfer(Transfer::Kind::receive, ranks_[(position_ - 1) / fan_out], terms);
    }
    for (const int child : children) transfer(Transfer::Kind::send, child, terms);
    return terms;
  }

 private:
  static constexpr size_t fan_out = 8;

  void transfer(Transfer::Kind kind, int peer, GroupTerms& terms) const try {
    WorkHandle work = parent_.new_work();
    work->add(Transfer{.kind = kind,
                       .peer = peer,
                       .tag = tag_,
                       .block = {reinterpret_cast<std::byte*>(&terms), sizeof terms},
                       .timeout = parent_.timeout(),
                       .label = label_});
    parent_.run(std::move(work));
  } catch (const Failure& failure) {
    if (failure.status() != TUTTI_MISMATCH || parent_.control().failure.is_set()) throw;
    throw Failure(TUTTI_MISMATCH,
                  fmt::format("rank {} and {} differ in the ranks or the settings of create_group, "
                              "or its tag {} has another use",
                              parent_.rank(), parent_.control().roster().describe(peer), tag_),
                  peer);
  }

  Communicator& parent_;
  std::span<const int> ranks_;
  size_t position_;
  uint64_t tag_;
  std::string label_;
};

}  // namespace

Communicator* create_group(Communicator& parent, std::span<const int> ranks, uint64_t tag,
                           const Config* config) {
  parent.refuse_if_inherited();
  check_members(parent, ranks);
  ControlPlane& whole = parent.control();
  Settings settings = settings_of_part(whole.settings, config);
  // The members would have to agree on which of them were lost during the call.
  if (settings.survive || whole.settings.survive)
    throw Failure(TUTTI_UNSUPPORTED, "create_group does not work with survive=1; use split");
  if (config == nullptr || !config->values.contains("name"))
    settings.name = fmt::format("{}/group {}", settings.name, tag);
  parent.refuse_if_failed();

  uint64_t digest = mix(0, fmt::format("{}", fmt::join(settings.shared(), ", ")));
  for (const int rank : ranks) digest = mix(digest, rank);
  const MemberTree tree(parent, ranks, tag, fmt::format("create_group {:x}", digest));
  std::shared_ptr<ControlPlane> part;
  try {
    const GroupTerms terms = tree.agree({random_number(), settings.silence_in_shrink()});
    part = open_part(parent, ranks, terms.nonce, terms.silence_in_shrink, std::move(settings));
    // After this, every member answers for the part.
    tree.agree(terms);
  } catch (const std::exception&) {
    // A message fails alone, which would leave the other members waiting.
    whole.failure.set_local(current_failure());
    parent.check();
  }
  return Communicator::create(parent.service(), part);
}

}  // namespace tutti
