#include "tests/chaos/checks.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

namespace tutti::testing::chaos {
namespace {

using Events = std::vector<const Event*>;

// More than the library buffers for a peer, so a send of this size cannot end without its receive.
constexpr size_t unbuffered_bytes = 256 << 10;

// What all the processes did with one communicator.
struct CommHistory {
  Events attempts;  // The init, split or shrink calls that tried to create it.
  Events members;   // The attempts that succeeded.
  Events calls;
};

bool any_of(const Events& events, const std::function<bool(const Event&)>& test) {
  return std::ranges::any_of(events, [&](const Event* event) { return test(*event); });
}

bool has_rank(uint32_t mask, int rank) { return (mask >> rank & 1) != 0; }

bool are_partners(const Event& send, const Event& receive) {
  return send.is_send() && receive.is_receive() && send.call == receive.call &&
         send.peer == receive.rank && receive.peer == send.rank;
}

class Checker {
 public:
  Checker(const Scenario& scenario, const SharedState& shared, double origin)
      : scenario_(scenario), shared_(shared), origin_(origin) {
    for (int process = 0; process < shared.processes; ++process) {
      for (const Event& event : shared.journals.at(process).events()) {
        if (event.comm != 0) comms_[event.comm].calls.push_back(&event);
        if (event.child == 0) continue;
        comms_[event.child].attempts.push_back(&event);
        if (event.succeeded()) comms_[event.child].members.push_back(&event);
        if (event.phase != Phase::init) continue;
        init_failed_ |= event.failed();
        inits_ended_ = std::max(inits_ended_, event.ended);
      }
    }
  }

  Findings run() {
    for (const auto& [name, comm] : comms_) {
      check_members(comm);
      check_masks(comm);
      check_mismatch(comm);
      check_links_recover(comm);
      for (const Event* event : comm.calls) {
        if (event->is_send()) check_delivery(comm, *event);
        if (event->is_receive()) check_receive(comm, *event);
        if (event->failed()) check_failure(comm, *event);
      }
    }
    for (const Event* event : comms_[first_comm].attempts) {
      if (event->failed()) check_init_failure(*event);
    }
    return findings_;
  }

 private:
  // Safety.

  // An init, a shrink or one color of a split creates exactly one group, whose ranks keep their
  // order.
  void check_members(const CommHistory& comm) {
    for (const Event* one : comm.members) {
      std::set<int> callers;
      for (const Event* attempt : comm.attempts) callers.insert(attempt->rank);
      if (one->child_size > std::ssize(callers)) unsafe("a member never made the call", *one);
      for (const Event* other : comm.members) {
        if (one->process >= other->process || other->phase == Phase::rejoin) continue;
        if (one->child_rank == other->child_rank || one->child_size != other->child_size) {
          unsafe("two groups go on from one communicator", *one, other);
        } else if ((std::pair(one->key, one->rank) < std::pair(other->key, other->rank)) !=
                   (one->child_rank < other->child_rank)) {
          unsafe("ranks are in the wrong order", *one, other);
        }
      }
    }
  }

  // Survivors agree on each call. A rank that they have excluded may disagree about the call that
  // excluded it, and none of its later calls succeeds.
  void check_masks(const CommHistory& comm) {
    std::map<int, Events> calls;
    std::map<int, int> first_call;
    for (const Event* event : comm.calls) {
      if (!event->has_ended() || event->mask == 0 || event->call < 0) continue;
      calls[event->call].push_back(event);
      first_call.try_emplace(event->process, event->call);
      if (!has_rank(event->mask, event->rank)) unsafe("a rank is not in its own mask", *event);
    }
    for (const auto& [call, events] : calls) {
      for (const Event* one : events) {
        for (const Event* other : events) {
          if (one->process >= other->process) continue;
          if (!has_rank(one->mask, other->rank) || !has_rank(other->mask, one->rank)) continue;
          if (std::tie(one->mask, one->admitted, one->status) !=
              std::tie(other->mask, other->admitted, other->status)) {
            unsafe("survivors disagree about a call", *one, other);
          }
        }
      }
    }
    for (const Event* event : comm.calls) {
      const bool is_collective = event->phase != Phase::message && event->phase != Phase::destroy;
      if (!is_collective || !event->succeeded() || event->call < 0) continue;
      const bool rejoined =
          shared_.journals.at(event->process).rejoins && event->comm == first_comm;
      if (rejoined && !first_call.contains(event->process)) continue;
      // A shrink that follows a failure counts as later than all the other ranks' calls on this
      // communicator.
      const bool recovers =
          event->phase == Phase::shrink && has_failed(comm, event->process, event->began);
      for (const auto& [call, events] : calls) {
        if ((rejoined && call < first_call[event->process]) || (call >= event->call && !recovers))
          continue;
        if (has_rank(events.front()->mask, event->rank)) continue;
        unsafe("a rank goes on although others have gone on without it", *event, events.front());
        break;
      }
    }
  }

  void check_mismatch(const CommHistory& comm) {
    const auto found = std::ranges::find_if(comm.calls, &Event::is_mismatched);
    if (found == comm.calls.end()) return;
    const Event& mismatched = **found;
    for (const Event* event : comm.calls) {
      if (event->needs_all && event->call == mismatched.call && event->succeeded() &&
          has_rank(event->mask, mismatched.rank) && std::popcount(event->mask) > 1) {
        unsafe("a call succeeded although the ranks differ in it", *event, &mismatched);
      }
      const std::string_view error = event->error.data();
      if (event->failed() && event->status == TUTTI_MISMATCH &&
          !(contains(error, " differs") &&
            contains(error, fmt::format("rank {} ", mismatched.rank)))) {
        unexplained("the text of a mismatch does not name the rank that differs", *event,
                    &mismatched);
      }
    }
    if (shared_.injections[1].time == 0 &&
        !any_of(comm.calls, [](const Event& event) { return event.status == TUTTI_MISMATCH; })) {
      unexplained("no rank was told of a mismatch", mismatched);
    }
  }

  // A send that did not fail must arrive, unless the sender or the receiver got an error or was
  // lost.
  void check_delivery(const CommHistory& comm, const Event& send) {
    if (!send.succeeded() && !send.is_dropped) return;
    if (saw_failure(comm, send.process, send.began) || !has_destroyed(comm, send.process)) return;
    const auto is_partner = [&](const Event& event) { return are_partners(send, event); };
    if (send.is_dropped && send.bytes > unbuffered_bytes && !any_of(comm.calls, is_partner)) {
      return unsafe("destroy succeeded although nobody received a send", send);
    }
    for (const Event* receive : comm.calls) {
      if (is_partner(*receive) && receive->received == send.index) return;
    }
    for (const Event* receive : comm.calls) {
      if (is_partner(*receive) && has_destroyed(comm, receive->process) &&
          !saw_failure(comm, receive->process, 0)) {
        return unsafe("a message is lost, and neither end was told", send, receive);
      }
    }
  }

  void check_receive(const CommHistory& comm, const Event& receive) {
    if (receive.is_dropped && receive.received < 0 && has_destroyed(comm, receive.process) &&
        !saw_failure(comm, receive.process, receive.began)) {
      return unsafe("destroy succeeded although a receive did not", receive);
    }
    if (receive.received < 0) return;
    int failed_before = 0;
    std::set<int> received;
    for (const Event* earlier : comm.calls) {
      if (!earlier->is_receive() || earlier->process != receive.process ||
          earlier->call != receive.call || earlier->index >= receive.index) {
        continue;
      }
      if (earlier->received >= receive.received) {
        return unsafe("messages came twice or out of order", receive, earlier);
      }
      earlier->received < 0 ? void(++failed_before) : void(received.insert(earlier->received));
    }
    for (const Event* send : comm.calls) {
      if (are_partners(*send, receive) && send->index < receive.received && send->succeeded() &&
          !received.contains(send->index) && failed_before == 0) {
        return unsafe("a receive passed over a send that had succeeded", receive, send);
      }
    }
  }

  // Liveness: an injected fault must explain each failure.

  void check_init_failure(const Event& event) {
    const bool retries = scenario_.breaks_init() && scenario_.replaces;
    if (event.status != TUTTI_PEER_LOST && event.status != TUTTI_TIMEOUT &&
        !(event.status == TUTTI_MISMATCH && retries)) {
      return unsafe("no fault explains this status", event);
    }
    using enum FaultKind;
    if (event.phase == Phase::init) {
      if (was_injected({kill, stop, cut, reset}, event.ended)) return;
      findings_.has_short_timeout |= event.status == TUTTI_TIMEOUT && scenario_.breaks_init();
      unexplained("init failed", event);
    } else if (!may_be_silent(event.ended) && !is_faulty(event.process, event.ended) &&
               count_present(comms_[first_comm], event.ended) > 0) {
      unexplained("a replacement was turned away from a running job", event);
    }
  }

  void check_failure(const CommHistory& comm, const Event& event) {
    using enum FaultKind;
    const double time = event.ended;
    if (event.status == TUTTI_ABORTED && was_injected({abort}, time)) {
      if (!contains(event.error.data(), "chaos")) unsafe("the abort's reason is missing", event);
      if (event.phase != Phase::shrink) return;
    } else if (event.status == TUTTI_ABORTED && was_injected({interrupt}, time)) {
      if (!scenario_.survives && event.phase != Phase::shrink) return;
    } else if (event.status == TUTTI_MISMATCH && was_injected({mismatch}, time)) {
      if (event.phase != Phase::shrink) return;
    } else if (event.status == TUTTI_TIMEOUT) {
      const bool is_short = scenario_.breaks_messages() && contains(event.error.data(), "tag");
      if (scenario_.breaks_init() || (is_short && was_injected({reset, stop, cut, late}, time)))
        return;
      findings_.has_short_timeout |= is_short;
      return unexplained("a wait ended only by its timeout", event);
    } else if (event.status != TUTTI_PEER_LOST) {
      return unsafe("no fault explains this status", event);
    }
    if (is_faulty(event.process, time)) return;

    if (event.phase == Phase::shrink) {
      if (must_go_on(comm, time)) unexplained("shrink failed for a healthy rank", event);
    } else if (is_untouched(comm, time)) {
      unexplained("a call failed although no fault touched its communicator", event);
    } else if (event.phase == Phase::message && !event.is_fatal) {
      if (!was_injected({reset}, time) && has_healthy_partner(comm, event)) {
        unexplained("a message between two healthy ranks failed", event);
      }
    } else if (scenario_.survives && event.phase != Phase::destroy &&
               (event.is_fatal || event.phase != Phase::collective) && must_go_on(comm, time)) {
      unexplained("another rank's fault failed a healthy survivor", event);
    }
    check_blame(comm, event);
  }

  // After a single kill, stop or lasting cut, errors on the first communicator must blame the
  // victim, even if other ranks have exited since.
  void check_blame(const CommHistory& comm, const Event& event) {
    const Fault& fault = scenario_.faults.front();
    const bool is_plain = fault.kind == FaultKind::kill || fault.kind == FaultKind::stop ||
                          (fault.kind == FaultKind::cut && fault.until == Until::others_end);
    if (!is_plain || shared_.injections[1].time != 0 || init_failed_ || event.comm != first_comm)
      return;
    for (int process = 0; process < shared_.processes; ++process) {
      const pid_t pid = shared_.journals.at(process).pid;
      if (!contains(event.error.data(), fmt::format("pid {}) is lost", pid))) continue;
      const bool is_lost = scenario_.survives ? is_faulty(process, event.ended) ||
                                                    has_failed(comm, process, INFINITY)
                                              : is_victim(process, event.ended);
      if (!is_lost) unexplained("an error blames a healthy rank", event);
    }
  }

  // A fault may fail the messages in flight, and those of the exchange that detects it. Later
  // messages between two running ranks must succeed.
  void check_links_recover(const CommHistory& comm) {
    double faults_ended = 0;
    for (const Injection& injection : shared_.injections)
      faults_ended = std::max({faults_ended, injection.time.load(), injection.ended.load()});
    std::set<int> tags;
    for (const Event* event : comm.calls) {
      if (event->phase != Phase::message || !event->failed() || event->is_fatal) continue;
      const bool has_partner = any_of(comm.calls, [&](const Event& other) {
        return (are_partners(*event, other) || are_partners(other, *event)) &&
               std::min(event->began, other.began) > faults_ended;
      });
      if (has_partner && tags.insert(event->call).second && tags.size() > 2) {
        findings_.has_short_timeout |= event->status == TUTTI_TIMEOUT;
        return unexplained("messages go on failing after the fault is over", *event);
      }
    }
  }

  // What the faults explain.

  bool was_injected(std::initializer_list<FaultKind> kinds, double before, double after = 0) const {
    for (size_t index = 0; index < scenario_.faults.size(); ++index) {
      const Injection& injection = shared_.injections.at(index);
      if (std::ranges::count(kinds, scenario_.faults[index].kind) > 0 && injection.time != 0 &&
          injection.time < before && std::max<double>(injection.time, injection.ended) > after) {
        return true;
      }
    }
    return false;
  }

  bool is_victim(int process, double time) const {
    for (size_t index = 0; index < scenario_.faults.size(); ++index) {
      const Injection& injection = shared_.injections.at(index);
      const FaultKind kind = scenario_.faults[index].kind;
      if (injection.time == 0 || injection.time > time) continue;
      if ((kind == FaultKind::kill || kind == FaultKind::stop || kind == FaultKind::interrupt) &&
          injection.process == process)
        return true;
      if (kind == FaultKind::cut &&
          shared_.journals.at(process).host == shared_.journals.at(injection.process).host) {
        return true;
      }
    }
    return false;
  }

  bool is_faulty(int process, double time) const {
    const double left = shared_.journals.at(process).left;
    return is_victim(process, time) || (left != 0 && left < time);
  }

  // Whether some rank may be unreachable without being known to be dead, so that a majority is
  // needed. Only a lifeline shows a death, and lifelines are connected at the end of init and again
  // after a reset.
  bool may_be_silent(double time) const {
    using enum FaultKind;
    if (init_failed_ || was_injected({stop, cut}, time) || was_injected({kill}, inits_ended_))
      return true;
    return scenario_.has(kill) && was_injected({reset}, time) &&
           std::abs(shared_.injections[1].time - shared_.injections[0].time) <
               scenario_.silence / 2;
  }

  bool is_healthy(const Event& member, double time) const {
    return member.phase != Phase::rejoin && !is_faulty(member.process, time);
  }

  // How many ranks have not been the same healthy process since the communicator was created.
  int count_faulty(const CommHistory& comm, double time) const {
    const auto healthy = [&](const Event* member) { return is_healthy(*member, time); };
    return comm.members.front()->child_size -
           static_cast<int>(std::ranges::count_if(comm.members, healthy));
  }

  bool is_present(const CommHistory& comm, const Event& member, double time) const {
    return is_healthy(member, time) && !any_of(comm.calls, [&](const Event& event) {
             return event.process == member.process && event.phase == Phase::destroy &&
                    event.began < time;
           });
  }

  int count_present(const CommHistory& comm, double time) const {
    const auto present = [&](const Event* member) { return is_present(comm, *member, time); };
    return static_cast<int>(std::ranges::count_if(comm.members, present));
  }

  // Whether the majority rule requires the healthy ranks to continue. If any rank may be silent,
  // every faulty rank counts as silent.
  bool must_go_on(const CommHistory& comm, double time) const {
    if (!may_be_silent(time)) return true;
    const int lead = count_present(comm, time) - count_faulty(comm, time);
    return lead > 0 || (lead == 0 && any_of(comm.members, [&](const Event& member) {
                          return member.child_rank == 0 && is_present(comm, member, time);
                        }));
  }

  bool is_untouched(const CommHistory& comm, double time) const {
    using enum FaultKind;
    const double created = std::ranges::min(comm.attempts, {}, &Event::began)->began;
    return count_faulty(comm, time) == 0 && !was_injected({reset, abort, mismatch}, time, created);
  }

  bool has_healthy_partner(const CommHistory& comm, const Event& message) const {
    return !has_failed(comm, message.process, INFINITY) &&
           !is_faulty(message.process, message.ended) &&
           any_of(comm.calls, [&](const Event& other) {
             return (are_partners(message, other) || are_partners(other, message)) &&
                    !is_faulty(other.process, message.ended) &&
                    !has_failed(comm, other.process, INFINITY);
           });
  }

  static bool has_failed(const CommHistory& comm, int process, double before) {
    return any_of(comm.calls, [&](const Event& event) {
      return event.process == process && event.failed() && event.is_fatal && event.ended <= before;
    });
  }

  // Whether the process got an error after the time `after`. Calling abort counts as getting one.
  [[nodiscard]] bool saw_failure(const CommHistory& comm, int process, double after) const {
    const Injection& injection = shared_.injections[0];
    const bool has_aborted = scenario_.faults.front().kind == FaultKind::abort &&
                             injection.process == process && injection.time > after;
    if (has_aborted) return true;
    return any_of(comm.calls, [&](const Event& event) {
      return event.process == process && event.failed() && event.ended > after;
    });
  }

  static bool has_destroyed(const CommHistory& comm, int process) {
    return any_of(comm.calls, [&](const Event& event) {
      return event.process == process && event.phase == Phase::destroy && event.has_ended();
    });
  }

  std::string cite(std::string text, const Event& event, const Event* other) const {
    for (const Event* cited : {&event, other}) {
      if (cited == nullptr) continue;
      text += fmt::format("\n    process {}: {}", cited->process, describe(*cited, origin_));
    }
    return text;
  }

  void unsafe(const char* text, const Event& event, const Event* other = nullptr) {
    findings_.safety.push_back(cite(text, event, other));
  }

  void unexplained(const char* text, const Event& event, const Event* other = nullptr) {
    findings_.liveness.push_back(cite(text, event, other));
  }

  const Scenario& scenario_;
  const SharedState& shared_;
  const double origin_;
  std::map<uint64_t, CommHistory> comms_;
  bool init_failed_ = false;
  double inits_ended_ = 0;
  Findings findings_;
};

}  // namespace

Findings check_journals(const Scenario& scenario, const SharedState& shared, double origin) {
  return Checker(scenario, shared, origin).run();
}

}  // namespace tutti::testing::chaos
