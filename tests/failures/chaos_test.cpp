// A random fault strikes a random program at a random moment. No rank may hang, crash, get a wrong
// result or blame the wrong rank.
#include <array>
#include <catch2/catch.hpp>
#include <deque>

#include "tests/failures/faults.hpp"
#include "tests/support/dice.hpp"

namespace tutti::testing {
namespace {

enum class Fault { kill, mismatch, abort, pause, stop, outage, cut };
constexpr std::array fault_names{"kill", "mismatch", "abort", "pause", "stop", "outage", "cut"};

// Both the test and the ranks derive this from the seed.
struct Scene {
  explicit Scene(uint64_t its_seed) : seed(its_seed) {
    using enum Fault;
    Dice dice(~seed);
    fault =
        dice.pick<Fault>({kill, kill, kill, mismatch, mismatch, abort, pause, stop, outage, cut});
    size = 2 + static_cast<int>(dice.below(sanitized ? 4 : 8));
    if (fault == outage || fault == cut || dice.one_in(8)) {
      hosts = std::min(size, 2 + static_cast<int>(dice.below(2)));
    }
    victim = static_cast<int>(dice.below(size));
    step = dice.one_in(5) ? 0 : static_cast<int>(dice.below(12));
    delay = std::chrono::microseconds(dice.below(1 << dice.below(13)));
    const bool may_be_threads = hosts == 0 && (fault == mismatch || fault == abort);
    do options = dice.pick(with_each_algorithm(size));
    while (options.threads && !may_be_threads);
    options.settings = options.settings + patient;
    if (fault == stop || fault == cut) options.settings["silence"] = short_setting;
    if (hosts > 0) options.settings["transports"] = dice.one_in(3) ? "tcp" : "shm,tcp";
    if (dice.one_in(3)) options.settings["single_copy"] = "1";
  }

  bool is_harmless() const { return fault == Fault::pause || fault == Fault::outage; }
  bool is_with_victim(int rank) const { return rank % hosts == victim % hosts; }

  uint64_t seed;
  Fault fault;
  int size;
  int hosts = 0;  // Or none, for loopback.
  int victim;
  int step;                         // The fault comes when the victim has reached this step,
  std::chrono::microseconds delay;  // and this much later.
  JobOptions options;
};

// One rank's run through the program. It ends at the first collective that fails.
class Player {
 public:
  Player(const Scene& scene, Rank& me)
      : scene_(scene), me_(me), shared_(scene.seed), own_(scene.seed * 31 + me.rank + 1) {}

  void play() {
    const bool is_victim = me_.rank == scene_.victim;
    std::jthread aborter([&] {
      if (!is_victim || scene_.fault != Fault::abort) return;
      me_.await("struck");
      RANK_OK(tutti_comm_abort(me_.comm, "chaos"));
      me_.signal("aborted");
    });
    me_.meet("started");
    for (int step = 0; step < scene_.step + 20 && !failed_; ++step) {
      if (is_victim && step == scene_.step) me_.signal("reached");
      collective(step);
      if (shared_.one_in(4)) message(step);
      while (!pending_.empty() && own_.one_in(2)) finish_oldest();
    }
    while (!pending_.empty()) finish_oldest();
    if (is_victim) me_.signal("reached");
    // However fast the program was, this barrier comes after the fault.
    me_.await(scene_.fault == Fault::abort ? "aborted" : "struck");
    judge(barrier(me_));
    RANK_CHECK(failed_ != scene_.is_harmless());
    if (aborter.joinable()) aborter.join();
    if (failed_ && !scene_.options.threads && own_.one_in(2)) _exit(0);
  }

 private:
  struct Posted {
    Trial trial;
    bool doomed;  // It needs every rank, and one of them is in another call.
    tutti_work* work = nullptr;
  };

  void collective(int step) {
    Call call = random_call(shared_, me_.size, false);
    tutti_options options{};
    const bool disputed = scene_.fault == Fault::mismatch && step == scene_.step;
    if (disputed && me_.rank == scene_.victim) alter(call, options);
    const bool doomed = disputed && (call.operation == Operation::allreduce ||
                                     call.operation == Operation::barrier);
    const Placement placement = random_placement(own_);
    me_.note(fmt::format("step {}, {}", step, describe(call, placement)));
    Posted posted{Trial(me_.comm, call, placement), doomed};
    const bool blocks = own_.one_in(2);
    const tutti_status status = posted.trial.post(blocks ? nullptr : &posted.work, options);
    if (blocks || status != TUTTI_OK) return conclude(posted, status);
    pending_.push_back(std::move(posted));
  }

  void alter(Call& call, tutti_options& options) {
    const Operation usual = call.operation;
    ++call.seed;
    if (usual != Operation::barrier && usual < Operation::reduce_scatterv && own_.one_in(2)) {
      call.count = call.count > 0 && own_.one_in(2) ? own_.below(call.count) : 2 * call.count + 1;
    } else if (own_.one_in(3)) {
      options.label = "odd";
    } else {
      while (call.operation == usual) call = random_call(own_, me_.size, false);
    }
  }

  void finish_oldest() {
    conclude(pending_.front(), finish(pending_.front().work));
    pending_.pop_front();
  }

  void conclude(const Posted& posted, tutti_status status) {
    RANK_CHECK(status != TUTTI_OK || !posted.doomed);
    status == TUTTI_OK ? posted.trial.verify() : posted.trial.verify_surroundings();
    posted.trial.spoil();
    judge(status);
  }

  // Each rank sends to the one at some distance. A message fails alone, so the program goes on.
  void message(int step) {
    const int distance = 1 + static_cast<int>(shared_.below(me_.size - 1));
    const size_t size = shared_.below(1 << shared_.below(22));
    const int to = (me_.rank + distance) % me_.size;
    const int from = (me_.rank + me_.size - distance) % me_.size;
    me_.note(fmt::format("step {}, {} bytes to rank {} and from rank {}", step, size, to, from));
    const Buffer in(size, own_.one_in(2) ? Memory::heap : Memory::mapped);
    const Buffer out(size);
    fill(in.bytes(), random_bytes(step * 100 + me_.rank));
    tutti_work* work = nullptr;
    const tutti_status posted =
        tutti_send(me_.comm, in.data(), size, TUTTI_UINT8, to, step, {}, &work);
    const tutti_status status =
        tutti_recv(me_.comm, out.data(), size, TUTTI_UINT8, from, step, {}, {});
    check_blame(status);
    RANK_CHECK(status != TUTTI_OK || holds(out.bytes(), random_bytes(step * 100 + from)));
    check_blame(posted == TUTTI_OK ? finish(work) : posted);
    RANK_CHECK(out.guards_intact());
    fill(in.bytes(), random_bytes(0));
  }

  void judge(tutti_status status) {
    check_blame(status);
    failed_ = failed_ || status != TUTTI_OK;
  }

  void check_blame(tutti_status status) const {
    if (status == TUTTI_OK) return;
    const std::string victim = fmt::format("rank {} ", scene_.victim);
    const std::string call = fmt::format("call {} differs", scene_.step + 1);
    switch (scene_.fault) {
      case Fault::kill:
      case Fault::stop:
        return RANK_BLAMES(status, scene_.victim);
      case Fault::mismatch:
        return RANK_FAILS(status, TUTTI_MISMATCH, call, victim);
      case Fault::abort:
        return RANK_FAILS(status, TUTTI_ABORTED, "chaos", victim);
      case Fault::cut:  // Each side has lost the other.
        RANK_FAILS(status, TUTTI_PEER_LOST, ") is lost");
        return RANK_CHECK(scene_.is_with_victim(blamed_rank()) != scene_.is_with_victim(me_.rank),
                          "{}", tutti_last_error());
      case Fault::pause:
      case Fault::outage:
        return RANK_OK(status);
    }
  }

  const Scene& scene_;
  Rank& me_;
  Dice shared_;  // All ranks throw these alike.
  Dice own_;
  std::deque<Posted> pending_;
  bool failed_ = false;
};

void strike(const Scene& scene, Job& job, const std::optional<Hosts>& hosts) {
  using enum Fault;
  job.await("reached");
  sleep_for(scene.delay);
  if (scene.fault == kill) {
    job.kill(scene.victim);
    job.wait(scene.victim);
  }
  if (scene.fault == pause || scene.fault == stop) job.stop(scene.victim);
  if (scene.fault == outage || scene.fault == cut) hosts->cut(scene.victim % scene.hosts);
  job.signal("struck");

  if (scene.is_harmless()) sleep_for(100 * scene.delay + 10ms);
  if (scene.fault == outage) hosts->mend(scene.victim % scene.hosts);
  for (int rank = 0; scene.fault == stop && rank < scene.size; ++rank) {
    if (rank != scene.victim) REQUIRE(job.wait(rank) == 0);
  }
  if (scene.fault == pause || scene.fault == stop) job.resume(scene.victim);
}

TEST_CASE("chaos: no hang, no crash, no wrong result and no wrong blame") {
  const uint64_t first = from_environment("CHAOS_SEED", 1);
  const uint64_t runs = from_environment("CHAOS_RUNS", sanitized ? 15 : 50);
  for (uint64_t seed = first; seed < first + runs; ++seed) {
    const Scene scene(seed);
    INFO(fmt::format("{} of rank {} at step {}; repeat with CHAOS_SEED={} CHAOS_RUNS=1",
                     fault_names.at(size_t(scene.fault)), scene.victim, scene.step, seed));
    if (scene.hosts > 0 && !Hosts::available()) continue;
    std::optional<Hosts> hosts;
    if (scene.hosts > 0) hosts.emplace(scene.hosts);
    JobOptions options =
        hosts ? across(*hosts, scene.hosts, scene.size, scene.options.settings) : scene.options;
    options.deadline = 60s;
    const auto play = [&] {
      Job job(options, [&](Rank& me) { Player(scene, me).play(); });
      strike(scene, job, hosts);
      job.finish();
    };
    CHECK_NOTHROW(play());
  }
}

}  // namespace
}  // namespace tutti::testing
