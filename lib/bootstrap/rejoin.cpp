#include "lib/bootstrap/rejoin.hpp"

#include <fmt/format.h>

#include "lib/bootstrap/card.hpp"
#include "lib/bootstrap/contacts.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

// How long one contact may keep the next from being tried.
constexpr double contact_seconds = 1;
constexpr size_t max_welcome_bytes = size_t{max_surviving_ranks} * (5 << 10);

struct Introduction {
  JoinReply welcome;
  JoinKey join_key;
  Address own_address;
};

void check_welcome(const JoinReply& welcome, const Launch& launch, const Settings& settings) {
  if (welcome.status != TUTTI_OK) {
    throw Failure(welcome.status, "the job has failed: " + printable(welcome.failure));
  }
  const auto differs = [](std::string_view what, const auto& mine, const auto& theirs) {
    return Failure(TUTTI_MISMATCH,
                   printable(fmt::format("this process has {}{}, but the job that it would rejoin "
                                         "has {}",
                                         what, mine, theirs)));
  };
  if (std::ssize(welcome.roster.cards) != launch.size) {
    throw differs("size ", launch.size, welcome.roster.cards.size());
  }
  const std::vector<std::string> shared = settings.shared();
  const auto [mine, theirs] = std::ranges::mismatch(shared, welcome.settings);
  if (mine != shared.end() && theirs != welcome.settings.end()) throw differs("", *mine, *theirs);
}

Introduction introduce(const Launch& launch, const Settings& settings, const Host& host,
                       InitDeadline& deadline) {
  const std::vector<RootAddress> contacts = find_contacts(launch, settings, host, deadline);
  if (contacts.empty()) {
    refuse("rejoin needs a way to a running rank, and has none: set ticket, address or contacts");
  }
  for (;; deadline.pause()) {
    std::vector<std::string> attempts;
    bool hopeful = false;
    for (const RootAddress& contact : contacts) {
      const JoinKey join_key = JoinKey::of(contact.secret, settings);
      Dial dial(contact.route, join_key.key,
                encode(Request{.purpose = Purpose::join, .nonce = random_number()}),
                max_welcome_bytes);
      const double until = deadline.time() + contact_seconds;
      Dial::State state{};
      while ((state = dial.advance(deadline.time())) == Dial::State::pending &&
             deadline.time() < until) {
        deadline.pause(dial.entry());
      }
      if (state == Dial::State::answered) {
        if (decode<uint32_t>(dial.answer()) != wire_version) {
          throw Failure(TUTTI_MISMATCH, "the job runs another version of tutti");
        }
        return {decode<JoinReply>(dial.answer()), join_key,
                local_address(dial.frames().socket()).value_or(Address())};
      }
      hopeful |= state == Dial::State::pending;
      attempts.push_back(dial.attempts());
    }
    const std::string tried = fmt::format("tried {}", fmt::join(attempts, ", "));
    if (!hopeful) {
      throw Failure(TUTTI_PEER_LOST,
                    "no rank of the job is there to rejoin: it has ended, lacks survive=1, or has "
                    "another secret or name; " +
                        tried);
    }
    const auto awaited = [&] { return "a rank of the job to answer; " + tried; };
    if (deadline.exhausted(awaited)) throw deadline.timeout(awaited());
  }
}

std::shared_ptr<Member> make_candidate(Introduction introduction, int rank,
                                       const Settings& settings, const Host& host,
                                       Service& service) {
  FlatRoster& flat = introduction.welcome.roster;
  JobInfo job{.own_address = introduction.own_address};
  for (const Card& card : flat.cards) {
    if (card.addresses.empty()) throw Malformed();
    job.one_host &= card.addresses.front().is_loopback();
    if (card.host == host.key) job.own_address = card.addresses.front().with_port(0);
  }
  Card card = make_card(settings, host, service);
  add_position(card);
  Listeners listeners = listen_for_peers(card, job, settings, host, service);
  flat.cards[rank] = std::move(card);
  flat.rank = rank;
  flat.key = introduction.join_key.key_of_job(flat.id);
  Roster roster = std::move(flat).unfold();
  roster.listeners = std::move(listeners);
  roster.join_key = std::move(introduction.join_key);
  check_transports(roster);
  const SenderInfo sender{std::move(introduction.welcome.view), random_number() | 1};
  return std::make_shared<Member>(service, std::move(roster), settings, sender);
}

// Returns false if others were admitted first, which has changed the roster.
bool await_admission(Member& member, InitDeadline& deadline) {
  Membership& membership = *member.membership();
  const MemberId own{member.roster().rank, member.sender().incarnation};
  const uint32_t admissions = membership.view()->admissions;
  const Doorbell& doorbell = member.connector().doorbell(Traffic::collective);
  membership.connect();
  for (size_t gone = 0, asked = 0;;) {
    doorbell.clear();
    const Membership::SharedView view = membership.view();
    if (member.failed()) throw member.announced_failure();
    if (view->has(own)) return true;
    if (view->admissions != admissions) return false;
    const auto awaited = [&] {
      return view->find(own.rank) == nullptr
                 ? "the other ranks to call tutti_comm_admit"
                 : fmt::format("rank {} to be lost; the job counts it as running", own.rank);
    };
    if (deadline.exhausted(awaited)) throw deadline.timeout(awaited());
    // The members are asked in turn, which shows a view that was missed, or the end of the job.
    std::vector<int> peers = view->ranks();
    std::erase(peers, own.rank);
    const bool is_gone = !peers.empty() &&
                         member.ask_and_wait(peers[asked++ % peers.size()], contact_seconds).kind ==
                             RpcResult::Kind::gone;
    gone = is_gone ? gone + 1 : 0;
    if (gone > peers.size()) {
      throw Failure(TUTTI_PEER_LOST, "the job has ended without admitting this process");
    }
    if (!is_gone) deadline.wait(doorbell.entry());
  }
}

}  // namespace

std::shared_ptr<Member> rejoin_job(const Launch& launch, const Settings& settings, Service& service,
                                   InitDeadline& deadline) {
  const Host host = Host::survey();
  for (;;) {
    Introduction introduction = introduce(launch, settings, host, deadline);
    check_welcome(introduction.welcome, launch, settings);
    auto member = make_candidate(std::move(introduction), launch.rank, settings, host, service);
    service.open(member);
    try {
      if (await_admission(*member, deadline)) return member;
    } catch (const std::exception&) {
      service.close(*member);
      throw;
    }
    service.close(*member);
  }
}

}  // namespace tutti
