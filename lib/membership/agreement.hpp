// How the members of one epoch agree on the next view. It is a state machine with no I/O and no
// clock, and runs one instance of Paxos for each epoch. docs/internals/agreement.md has the whole
// safety argument.
//
// A member that needs a change leads a ballot, unless it follows one, whose leader it then watches.
// The leader asks all members for a promise, proposes the voters (those who gave one) as the new
// members, and decides when each voter has accepted.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include "lib/control/view.hpp"

namespace tutti {

struct Ballot {
  uint32_t round = 0;  // 0 is no ballot.
  int32_t leader = 0;

  auto operator<=>(const Ballot&) const = default;
  auto fields() { return std::tie(round, leader); }
};

// What is known of a member that has certainly ended.
struct DeathRecord {
  int32_t rank = 0;
  uint32_t contested = 0;  // One more than the last epoch that it contested.
  uint64_t committed = 0;  // Its last committed calls, if it left in good order.
  uint64_t gpu_committed = 0;

  auto fields() { return std::tie(rank, contested, committed, gpu_committed); }
};

// What a voter tells the leader with its promise.
struct VoterState {
  Progress progress;
  std::vector<DeathRecord> dead;
  std::vector<Replacement> candidates;  // Processes that have asked to be admitted.

  auto fields() { return std::tie(progress, dead, candidates); }
};

struct PaxosRequest {
  enum class Kind : uint8_t {
    ping,       // Only to exchange SenderInfo, which carries the view.
    prepare,    // Phase 1: promise to ignore lower ballots.
    contest,    // Mark yourself as having contested the epoch.
    accept,     // Phase 2: keep `proposal`.
    no_quorum,  // The voters are too few, and must fence themselves.
  };

  Kind kind = Kind::ping;
  uint32_t epoch = 0;
  Ballot ballot;
  View proposal;

  auto fields() { return std::tie(kind, epoch, ballot, proposal); }
};

struct PaxosReply {
  Ballot promised;  // The request's own ballot, unless a higher one was promised.
  Ballot accepted;
  View proposal;
  VoterState voter;
  std::vector<int32_t> silent;  // The ranks that the voter has found silent.

  auto fields() { return std::tie(promised, accepted, proposal, voter, silent); }
};

// The larger group wins, and in a tie the one with the lowest rank. There is at least one voter.
bool is_quorum(std::span<const int> voters, std::span<const int> against);

class Agreement {
 public:
  enum class Absence : uint8_t { refused, silent };
  enum class FenceCause : uint8_t { left_out, outnumbered };

  // None of these calls back into the agreement.
  class World {
   public:
    virtual ~World() = default;
    // Ends in one call of `on_reply` or `on_no_reply`.
    virtual void send(int to, const PaxosRequest& request) = 0;
    // From now until the next view, this rank commits nothing.
    virtual VoterState freeze() = 0;
    // Marks this rank as having contested the epoch, where witnesses of its death will see it.
    virtual void contest(uint32_t epoch) = 0;
    virtual void install(const View& view) = 0;
    // This rank takes no more part. `absent` are the ranks that outnumbered it, if it knows them.
    virtual void fence(FenceCause why, const std::vector<int>& absent) = 0;
  };

  // If `own` is not in the view, this rank waits to be admitted.
  Agreement(World& world, MemberId own, View view)
      : world_(world), own_(own), view_(std::move(view)) {}

  [[nodiscard]] const View& view() const { return view_; }
  [[nodiscard]] SenderInfo sender() const { return {view_, own_.incarnation, fenced_}; }

  // Call this first for every message. Returns whether the sender is still a member.
  bool check_sender(int from, const SenderInfo& theirs);
  // The epoch has to end, perhaps because this rank has found a peer silent.
  void request_view_change(std::optional<int> silent = {});
  PaxosReply answer(const PaxosRequest& request);
  void on_reply(int from, const PaxosRequest& request, const PaxosReply& reply);
  void on_no_reply(int from, const PaxosRequest& request, Absence absence);
  // This rank takes no more part, which to the others is the same as its death.
  void leave();
  // The same, and the World is told why.
  void fence(FenceCause why, const std::vector<int>& absent = {});
  // World::freeze would now report one more death.
  void on_death();
  // To be called at a steady pace, some tens of milliseconds apart.
  void tick();
  // Whether this rank found `rank` silent in the epoch before the current one.
  [[nodiscard]] bool was_silent(int rank) const { return were_silent_.contains(rank); }

 private:
  enum class Role : uint8_t { idle, following, preparing, accepting };

  // Reset at the start of each epoch.
  struct State {
    Role role = Role::idle;
    Ballot promised;
    Ballot accepted;
    View proposal;
    std::set<int> silent;
    bool watching = false;  // A ping to the leader is under way.
    int retries = 0;

    // These belong to the ballot that this rank leads.
    std::map<int, PaxosReply> promises;
    std::map<int, Absence> absent;
    std::vector<int> voters;
    View to_propose;
    std::set<int> unconfirmed;  // Voters who have yet to answer the latest request.
    int ticks = 0;
  };

  struct Count;

  [[nodiscard]] bool is_current(const PaxosRequest& request) const;
  void adopt(const View& view);
  void follow(Ballot ballot);
  void lead();
  [[nodiscard]] Count count() const;
  void try_to_propose();
  void propose(const Count& count);
  void send_to_voters(PaxosRequest::Kind kind);
  [[nodiscard]] View next_view(const Count& count) const;
  void decide();

  World& world_;
  const MemberId own_;
  View view_;
  bool fenced_ = false;
  State state_;
  std::set<int> were_silent_;
};

}  // namespace tutti
