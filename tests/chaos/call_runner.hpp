// Makes one process's collectives, sends and receives, checks their data, and records each call.
#pragma once

#include "tests/chaos/gpu.hpp"
#include "tests/chaos/injector.hpp"

namespace tutti::testing::chaos {

struct Transfer {
  Event* event;
  Buffer buffer;
  Mirror mirror;
  tutti_work* work = nullptr;
};

// A communicator, and how far this rank is in its program.
struct Group {
  bool is_first() const { return name == first_comm; }

  tutti_comm* comm;
  uint64_t name;
  int generation = 0;
  bool is_temporary = false;  // The rank goes back to the parent communicator after this one.
  int rank = tutti_comm_rank(comm);
  int size = tutti_comm_size(comm);
  uint32_t everybody = (1U << size) - 1;
  int step = 0;
  int calls = 0;
  int shrinks = 0;
  uint32_t mask = everybody;
  bool failed = false;
  std::vector<Transfer> dropped;  // Their buffers must live until destroy.
};

uint32_t to_bits(std::span<const int32_t> mask);
// The index of the message that is intact in the buffer, or -1.
int identify(const Transfer& transfer);

class CallRunner {
 public:
  CallRunner(const Scenario& scenario, SharedState& shared, int process);

 protected:
  // Runs a few collectives, each either blocking or asynchronous. `dice` has the same seed on all
  // ranks.
  void run_collectives(Group& group, Dice& dice, bool is_last_step);
  // Each rank sends some messages with one tag to the rank at some distance.
  void exchange(Group& group, Dice& dice, bool is_last_step);

  Event& begin(const Event& event);
  Event& begin(Group& group, Event event);
  // Returns whether the call succeeded. With no `group`, a failure counts as fatal.
  bool end(Event& event, tutti_status status, Group* group = nullptr, tutti_comm* child = nullptr);
  // Records the mask of the collective that has just ended, and returns it.
  static std::vector<int32_t> read_mask(Group& group, Event& event, tutti_work* work = nullptr);

  const Scenario& scenario_;
  SharedState& shared_;
  const int process_;
  Journal& journal_;
  Dice own_;  // Makes the choices in which ranks may differ.
  Injector injector_;

 private:
  enum class Mode { blocking, handle, dropped };

  // A collective that has yet to be checked.
  struct Posted {
    Trial trial;
    Call call;
    Event* event;
    tutti_work* work = nullptr;
    Mirror mirror;
    std::byte* active = nullptr;  // Its mask on the GPU, once it is on the stream.
  };

  static tutti_options options(double timeout);
  tutti_status post_on_gpu(Posted& posted, tutti_options given);
  void conclude(Group& group, const Posted& posted, tutti_status status);
  void conclude_on_gpu(Group& group, const Posted& posted, tutti_status status);
  void alter(Call& call, tutti_options& given, int size);
  Transfer start_transfer(Group& group, Event& event, Mode mode, const tutti_options& given);
  void end_transfer(Group& group, const Transfer& transfer, tutti_status status);

  const std::unique_ptr<Gpu> gpu_;
};

}  // namespace tutti::testing::chaos
