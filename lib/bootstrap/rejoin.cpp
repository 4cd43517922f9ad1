// The init of a replacement, a process that takes a lost rank's number. It gets the job's roster
// from any rank that answers, becomes a candidate, and waits until the survivors admit it.
#include <fmt/format.h>

#include "lib/bootstrap/card.hpp"
#include "lib/bootstrap/contacts.hpp"

namespace tutti {
namespace {

// How long one contact may keep the next from being tried.
constexpr double contact_seconds = 1;
constexpr size_t max_join_reply_bytes = size_t{max_surviving_ranks} * (5 << 10);

struct FoundJob {
  JoinReply reply;
  JoinKey join_key;
  Address own_address;
};

void check_fit(const JoinReply& reply, const Init& init) {
  if (reply.status != TUTTI_OK)
    throw Failure(reply.status, "the job has failed: " + printable(reply.failure));
  const auto differs = [](std::string_view what, const auto& mine, const auto& theirs) {
    return Failure(
        TUTTI_MISMATCH,
        printable(fmt::format("this process has {}{}, but the job that it would rejoin has {}",
                              what, mine, theirs)));
  };
  if (std::ssize(reply.roster.cards) != init.launch.size)
    throw differs("size ", init.launch.size, reply.roster.cards.size());
  const std::vector<std::string> shared = init.settings.shared();
  const auto [mine, theirs] = std::ranges::mismatch(shared, reply.settings);
  if (mine != shared.end() && theirs != reply.settings.end()) throw differs("", *mine, *theirs);
}

FoundJob find_job(Init& init) {
  const std::vector<RootAddress> contacts = find_contacts(init);
  if (contacts.empty()) {
    refuse("rejoin needs a way to a running rank, and has none: set ticket, address or contacts");
  }
  for (InitDeadline& deadline = init.deadline;;) {
    std::vector<std::string> attempts;
    bool may_answer = false;
    for (const RootAddress& contact : contacts) {
      const JoinKey join_key = JoinKey::of(contact.secret, init.settings);
      const Request request{.purpose = Purpose::join, .nonce = random_number()};
      Dial dial(contact.route, join_key.key, encode(request), max_join_reply_bytes);
      const double until = deadline.waited() + contact_seconds;
      Dial::State state{};
      while ((state = dial.advance(deadline.waited())) == Dial::State::pending &&
             deadline.waited() < until) {
        deadline.pause(dial.entry());
      }
      if (state == Dial::State::answered) {
        if (decode<uint32_t>(dial.answer()) != wire_version) {
          throw Failure(TUTTI_MISMATCH, "the job runs another version of tutti");
        }
        return {decode<JoinReply>(dial.answer()), join_key,
                local_address(dial.frames().socket()).value_or(Address())};
      }
      may_answer |= state == Dial::State::pending;
      attempts.push_back(dial.attempts());
    }
    const std::string tried = fmt::format("tried {}", fmt::join(attempts, ", "));
    if (!may_answer) {
      throw Failure(TUTTI_PEER_LOST,
                    "no rank of the job is there to rejoin: it has ended, lacks survive=1, or has "
                    "another secret or name; " +
                        tried);
    }
    deadline.retry("a rank of the job to answer; " + tried);
  }
}

std::shared_ptr<ControlPlane> become_candidate(FoundJob found, Init& init) {
  FlatRoster& flat = found.reply.roster;
  JobInfo job{.own_address = found.own_address};
  for (const Card& card : flat.cards) {
    if (card.addresses.empty()) throw Malformed();
    job.one_host &= card.addresses.front().is_loopback();
    if (card.host == init.host.key) job.own_address = card.addresses.front().with_port(0);
  }
  flat.rank = init.launch.rank;
  flat.key = found.join_key.key_of_job(flat.id);
  Card& card = flat.cards[flat.rank];
  // Delays are measured from the host of the first rank 0, which may be gone by now.
  const uint32_t delay = card.delay_microseconds;
  card = make_card(init.settings, init.host, init.service);
  card.delay_microseconds = delay;
  add_position(card);
  Listeners listeners = listen_for_peers(card, job, init.settings, init.host, init.service);
  Roster roster = make_roster(std::move(flat), std::move(listeners));
  roster.join_key = std::move(found.join_key);
  return ControlPlane::open(init.service, std::move(roster), init.settings,
                            {std::move(found.reply.view), random_number() | 1});
}

// Returns false if other candidates were admitted first, which has changed the roster.
bool await_admission(ControlPlane& control, InitDeadline& deadline) {
  Membership& membership = *control.membership;
  const MemberId own{control.rank, membership.sender().incarnation};
  const uint32_t admissions = membership.view()->admissions;
  const Doorbell& doorbell = *control.doorbell(Traffic::collective);
  membership.connect();
  for (size_t gone = 0, asked = 0;;) {
    doorbell.clear();
    const Membership::SharedView view = membership.view();
    if (control.failure.is_set()) throw control.failure.cause();
    if (view->has(own)) return true;
    if (view->admissions != admissions) return false;
    const std::string awaited =
        view->find(own.rank) == nullptr
            ? "the other ranks to call tutti_comm_admit"
            : fmt::format("rank {} to be lost; the job counts it as running", own.rank);
    if (deadline.expired()) throw deadline.timeout(awaited);
    deadline.set_awaited(awaited);
    // The members are pinged in turn, which shows a view that was missed, or the end of the job.
    std::vector<int> peers = view->ranks();
    std::erase(peers, own.rank);
    const bool is_gone =
        !peers.empty() &&
        control.endpoint.ping_and_wait(peers[asked++ % peers.size()], contact_seconds).is_gone();
    gone = is_gone ? gone + 1 : 0;
    if (gone > peers.size())
      throw Failure(TUTTI_PEER_LOST, "the job has ended without admitting this process");
    if (!is_gone) deadline.wait(doorbell.entry());
  }
}

}  // namespace

std::shared_ptr<ControlPlane> rejoin_job(Init& init) {
  for (;;) {
    FoundJob found = find_job(init);
    check_fit(found.reply, init);
    std::shared_ptr<ControlPlane> control = become_candidate(std::move(found), init);
    if (await_admission(*control, init.deadline)) return control;
  }
}

}  // namespace tutti
