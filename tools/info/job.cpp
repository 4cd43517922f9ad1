#include "tools/info/job.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <list>
#include <map>
#include <set>

#include "lib/control/acceptor.hpp"
#include "lib/control/protocol.hpp"
#include "lib/control/roster.hpp"
#include "lib/os/clock.hpp"
#include "lib/os/log.hpp"
#include "lib/os/thread.hpp"
#include "tools/info/table.hpp"

namespace tutti::info {
namespace {

constexpr size_t max_open_questions = 256;
constexpr size_t max_roster_bytes = size_t{1} << 30;

// Puts questions 0 to count - 1, many at a time, and hands over each when it has ended.
void ask_all(size_t count, double timeout, const std::function<Dial(size_t)>& dial,
             const std::function<void(size_t, Dial::State, Dial&)>& hear) {
  struct Rpc {
    size_t index;
    Dial dial;
    double deadline;
  };
  std::list<Rpc> open;
  for (size_t next = 0; next < count || !open.empty();) {
    for (; next < count && open.size() < max_open_questions; ++next) {
      open.push_back({next, dial(next), now() + timeout});
    }
    std::vector<pollfd> entries;
    open.remove_if([&](Rpc& rpc) {
      const Dial::State state = rpc.dial.advance(now());
      if (state == Dial::State::pending && now() < rpc.deadline) {
        entries.push_back(rpc.dial.entry());
        return false;
      }
      hear(rpc.index, state, rpc.dial);
      return true;
    });
    if (!entries.empty()) poll_for(entries, 0.02);
  }
}

// The names of the service threads' listeners, which start with "tutti-PID-".
std::vector<std::string> find_services(std::optional<int> process) {
  const std::string prefix = process ? fmt::format(" @tutti-{}-", *process) : " @tutti-";
  std::set<std::string> names;
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    const size_t found = line.find(prefix);
    if (found != std::string::npos) names.insert(line.substr(found + 2));
  }
  return {names.begin(), names.end()};
}

struct Found {
  std::map<uint64_t, Roster> rosters;
  std::vector<std::string> inits;
};

// Anyone may take such a name, so only this user's processes are believed, unless it is root.
Found find_jobs(std::optional<int> process, double timeout) {
  const std::vector<std::string> names = find_services(process);
  Found found;
  bool silent = false;
  const auto dial = [&](size_t index) {
    return Dial({{{Address::Family::local, names[index]}}}, {},
                encode(Request{.purpose = Purpose::rosters}), max_roster_bytes);
  };
  ask_all(names.size(), timeout, dial, [&](size_t, Dial::State state, Dial& asked) {
    silent = silent || state == Dial::State::pending;
    if (state != Dial::State::answered) return;
    if (geteuid() != 0 && credentials_of(asked.frames().socket().get()).uid != geteuid()) return;
    auto listing = decode<RosterList>(asked.answer());
    std::ranges::move(listing.inits, std::back_inserter(found.inits));
    for (FlatRoster& flat : listing.rosters) {
      // A rank that is still in init, or has destroyed the communicator, has no cards.
      const uint64_t id = flat.id;
      if (!flat.cards.empty()) found.rosters.try_emplace(id, std::move(flat).unfold());
    }
  });
  if (!found.rosters.empty() || !found.inits.empty()) return found;
  const std::string who = process ? fmt::format("process {}", *process) : "every process found";
  if (silent) throw std::runtime_error(who + " is silent, as if stopped; ask another rank");
  if (!names.empty()) throw std::runtime_error(who + " is another user's, or has no communicator");
  throw std::runtime_error(process ? who + " is no rank; with no PID, all on this host are asked"
                                   : "no process on this host has a communicator");
}

struct Answer {
  std::optional<Report> report;
  std::string trouble;  // If there is none.

  [[nodiscard]] bool waits() const {
    return report && report->collective_wait() &&
           report->collective_wait()->seconds >= max_sleep_seconds;
  }
};

std::vector<Answer> ask_ranks(const Roster& roster, double timeout) {
  std::vector<Answer> answers(roster.size());
  const auto dial = [&](size_t rank) {
    const Request request{.communicator = roster.id, .to = int(rank), .nonce = random_number()};
    return Dial(roster.control_route(int(rank)), roster.key, encode(request),
                Acceptor::max_frame_bytes);
  };
  ask_all(answers.size(), timeout, dial, [&](size_t rank, Dial::State state, Dial& asked) {
    if (state == Dial::State::answered) answers[rank].report = decode<Reply>(asked.answer()).report;
    answers[rank].trouble = state == Dial::State::pending ? "silent: stopped or out of reach"
                                                          : "gone: it has left or died";
  });
  return answers;
}

// For each rank, how it stands out, if it does. In a job that runs, ranks are in different calls at
// different moments, so one is behind only if another has fallen asleep in a later call.
std::vector<std::string> find_odd_ones(const std::vector<Answer>& answers) {
  uint64_t awaited_call = 0;
  uint64_t common_call = UINT64_MAX;
  for (const Answer& answer : answers) {
    if (!answer.report) continue;
    common_call = std::min(common_call, answer.report->history.calls);
    if (answer.waits()) awaited_call = std::max(awaited_call, answer.report->history.calls);
  }
  const auto run_of = [&](const Answer& answer) {
    return answer.report ? answer.report->history.at(common_call) : nullptr;
  };
  std::map<uint64_t, int> votes;
  for (const Answer& answer : answers) {
    if (const CallRun* run = run_of(answer)) ++votes[run->chain];
  }
  const auto is_outvoted = [&](const CallRun& run) {
    return std::ranges::any_of(votes, [&](const auto& other) {
      return other.first != run.chain && other.second >= votes.at(run.chain);
    });
  };

  std::vector<std::string> marks;
  for (const Answer& answer : answers) {
    std::string& mark = marks.emplace_back();
    if (!answer.report) {
      mark = answer.trouble;
    } else if (const CallRun* run = run_of(answer); run != nullptr && is_outvoted(*run)) {
      mark = "its calls differ";
    } else if (!answer.waits() && answer.report->history.calls < awaited_call) {
      mark = fmt::format("has not reached call {}", awaited_call);
    }
  }
  return marks;
}

std::string describe(std::span<const Wait> waits) {
  std::vector<std::string> texts;
  for (const Wait& wait : waits) {
    const bool has_column = wait.kind == Wait::Kind::collective;
    texts.push_back(fmt::format("{:.1f} s for rank {}{}", wait.seconds, wait.peer,
                                has_column ? "" : " in " + printable(wait.call)));
  }
  return fmt::format("{}", fmt::join(texts, "; "));
}

std::set<std::string> find_deadlocks(const std::vector<Answer>& answers) {
  std::set<std::string> deadlocks;
  std::set<int> followed;  // A path that meets an earlier one finds nothing new.
  const auto wait_of = [&](int rank) -> std::optional<Wait> {
    if (rank < 0 || rank >= std::ssize(answers) || !answers[rank].report) return std::nullopt;
    return followed.insert(rank).second ? blocking_wait(answers[rank].report->waits) : std::nullopt;
  };
  for (int rank = 0; rank < std::ssize(answers); ++rank) {
    if (const auto deadlock = find_deadlock(rank, wait_of)) deadlocks.insert(*deadlock);
  }
  return deadlocks;
}

void print_job(const Roster& roster, double timeout) {
  const std::vector<Answer> answers = ask_ranks(roster, timeout);
  const std::vector<std::string> marks = find_odd_ones(answers);
  std::vector<Row> rows{{"rank", "host", "pid", "node/cache", "call", "waiting"}};
  std::set<std::string> failures;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const Card& card = roster.card(rank);
    const auto number = [](int value) { return value < 0 ? "-" : std::to_string(value); };
    std::string call = "?";
    std::string wait;
    if (const std::optional<Report>& report = answers[rank].report) {
      call = (report->history.in_call ? "in " : "after ") + report->history.last_call();
      if (const HistorySnapshot& gpu = report->gpu_history; gpu.calls > 0) {
        call += (gpu.in_call ? "; in " : "; after ") + gpu.last_call();
      }
      wait = report->leaving && report->waits.empty() ? "in destroy" : describe(report->waits);
      if (report->status != TUTTI_OK) failures.insert(report->failure);
    }
    rows.push_back({std::to_string(rank), card.host_name, std::to_string(card.process),
                    number(card.numa) + "/" + number(card.cache), call, wait,
                    marks[rank].empty() ? "" : "<- " + marks[rank]});
  }
  fmt::print("communicator {}, size {}\n",
             roster.name.empty() ? fmt::format("{:016x}", roster.id)
                                 : fmt::format("\"{}\"", printable(roster.name)),
             roster.size());
  print_table(rows);
  for (const std::string& deadlock : find_deadlocks(answers)) fmt::print("{}\n", deadlock);
  for (const std::string& failure : failures) fmt::print("failed: {}\n", printable(failure));
}

}  // namespace

void print_jobs(std::optional<int> process, double timeout) {
  Found found = find_jobs(process, timeout);
  std::ranges::sort(found.inits);
  for (const std::string& init : found.inits) fmt::print("{}\n", printable(init));
  const char* gap = found.inits.empty() ? "" : "\n";
  for (const auto& [id, roster] : found.rosters) {
    fmt::print("{}", gap);
    gap = "\n";
    print_job(roster, timeout);
  }
}

}  // namespace tutti::info
