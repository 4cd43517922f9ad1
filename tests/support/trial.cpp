// One model covers every collective: blocks go from senders to receivers, which may reduce them.
#include "tests/support/trial.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

namespace tutti::testing {
namespace {

enum Trait : unsigned {
  from_root = 1,  // only the root sends
  to_root = 2,    // only the root receives
  scatters = 4,   // the input has a block for each receiver
  gathers = 8,    // the output has a block for each sender
  reducing = 16,  // the senders' blocks become one
  uneven = 32,    // each block has its own pointer and count
  dataless = 64,
};

struct Shape {
  const char* name;
  unsigned traits;
};

// In the order of Operation.
constexpr std::array<Shape, 14> shapes{{
    {"allreduce", reducing},
    {"reduce", reducing | to_root},
    {"broadcast", from_root},
    {"barrier", dataless},
    {"reduce_scatter", reducing | scatters},
    {"allgather", gathers},
    {"alltoall", scatters | gathers},
    {"gather", gathers | to_root},
    {"scatter", scatters | from_root},
    {"reduce_scatterv", uneven | reducing | scatters},
    {"allgatherv", uneven | gathers},
    {"alltoallv", uneven | scatters | gathers},
    {"gatherv", uneven | gathers | to_root},
    {"scatterv", uneven | scatters | from_root},
}};

const Shape& shape_of(Operation operation) { return shapes.at(static_cast<size_t>(operation)); }
bool is(const Call& call, Trait trait) { return (shape_of(call.operation).traits & trait) != 0; }

template <class Enumeration>
std::vector<Enumeration> up_to(Enumeration last) {
  std::vector<Enumeration> all(static_cast<size_t>(last) + 1);
  std::ranges::generate(all, [next = 0]() mutable { return static_cast<Enumeration>(next++); });
  return all;
}

uint64_t seed_of(const Call& call, int from, int to) {
  return (call.seed * 1009 + from) * 1009 + to;
}

// Up to nine integers of at most this magnitude have exact partial sums in `dtype`, even after each
// rank's factor is applied.
int exact_limit(tutti_dtype dtype) {
  if (element_size(dtype) == 1) return 1;
  if (dtype == TUTTI_BFLOAT16) return 7;
  return dtype == TUTTI_FLOAT16 ? 56 : 100'000;
}

std::vector<double> random_floats(const Call& call, uint64_t seed, size_t count) {
  std::mt19937_64 random(seed);
  const bool complex = is_complex(call.dtype);
  std::vector<double> values(complex ? 2 * count : count);
  const auto sign = [&] { return random() % 2 == 0 ? 1.0 : -1.0; };
  if (call.rounding) {
    std::uniform_real_distribution<double> exponent(-4, 4);
    for (double& value : values) value = sign() * std::exp2(exponent(random));
  } else if (call.op != TUTTI_PROD) {
    std::uniform_int_distribution<int> whole(-exact_limit(call.dtype), exact_limit(call.dtype));
    for (double& value : values) value = whole(random);
  } else if (!complex) {
    for (double& value : values) value = std::ldexp(sign(), static_cast<int>(random() % 3) - 1);
  } else {
    // No product of ±(2+i) and ±(3+2i) has a zero part, whose sign would depend on the order.
    for (size_t i = 0; i < values.size(); i += 2) {
      const double direction = sign();
      const auto real = static_cast<double>(2 + random() % 2);
      values[i] = direction * real;
      values[i + 1] = direction * (real - 1);
    }
  }
  return values;
}

bool matches(const Call& call, std::span<const std::byte> got, std::span<const std::byte> wanted) {
  if (same_values(call.dtype, got, wanted)) return true;
  return call.tolerance > 0 &&
         std::ranges::equal(
             decode(call.dtype, got), decode(call.dtype, wanted),
             [&](double a, double b) { return std::abs(a - b) <= call.tolerance * std::abs(b); });
}

// Describes the first element of `block` that differs from the repeated pattern. Empty if none
// does.
std::string difference(const Call& call, std::span<const std::byte> block, const Bytes& pattern) {
  const size_t width = element_size(call.dtype);
  std::span<const std::byte> accepted = pattern;
  for (size_t at = 0; at < block.size(); at += pattern.size()) {
    const auto piece = block.subspan(at, std::min(pattern.size(), block.size() - at));
    if (same_values(call.dtype, piece, accepted)) continue;
    for (size_t offset = 0; offset < piece.size(); offset += width) {
      const auto got = piece.subspan(offset, width);
      const auto wanted = std::span(pattern).subspan(offset, width);
      if (!matches(call, got, wanted)) {
        return fmt::format("element {} of {} is {}, not {}", (at + offset) / width,
                           block.size() / width, decode(call.dtype, got)[0],
                           decode(call.dtype, wanted)[0]);
      }
    }
    accepted = piece;
  }
  return {};
}

// A list of blocks as the C ABI takes it. On a rank that has none, every pointer is null.
struct Arguments {
  Arguments(std::span<const std::span<std::byte>> blocks, tutti_dtype dtype,
            const std::function<void*(void*)>& relocate) {
    for (auto block : blocks) {
      pointers.push_back(relocate(block.data()));
      counts.push_back(block.size() / element_size(dtype));
    }
  }
  void* first() const { return pointers.empty() ? nullptr : pointers[0]; }

  std::vector<void*> pointers;
  std::vector<size_t> counts;
};

}  // namespace

const std::vector<Operation> all_operations = up_to(Operation::scatterv);
const std::vector<tutti_dtype> all_dtypes = up_to(TUTTI_COMPLEX128);
const std::vector<tutti_op> all_ops = up_to(TUTTI_BXOR);

bool reduces(Operation operation) { return (shape_of(operation).traits & reducing) != 0; }

std::string describe(const Call& call, const Placement& placement) {
  return fmt::format(
      "{}(count {}, dtype {}, op {}, root {}, seed {}{}{}), memory {} to {}, skew {}{}",
      shape_of(call.operation).name, call.count, static_cast<int>(call.dtype),
      static_cast<int>(call.op), call.root, call.seed, call.rounding ? ", rounding" : "",
      call.factors ? ", factors" : "", static_cast<int>(placement.in),
      static_cast<int>(placement.out), placement.skew, placement.in_place ? ", in place" : "");
}

Trial::Trial(tutti_comm* comm, Call call, const Placement& placement)
    : comm_(comm),
      rank_(tutti_comm_rank(comm)),
      size_(tutti_comm_size(comm)),
      call_(std::move(call)),
      placement_(placement) {
  if (is(call_, dataless)) return;
  std::vector<size_t> in_sizes;
  std::vector<size_t> out_sizes;
  if (!is(call_, from_root) || rank_ == call_.root) {
    for (int to = 0; to < (is(call_, scatters) ? size_ : 1); ++to) {
      in_sizes.push_back(block_size(rank_, to));
    }
  }
  if (!is(call_, to_root) || rank_ == call_.root) {
    for (int from = 0; from < (is(call_, gathers) ? size_ : 1); ++from) {
      out_sizes.push_back(block_size(from, rank_));
    }
  }

  if (placement.in_place && in_sizes == out_sizes) {
    ins_ = outs_ = allocate(in_sizes, placement.in);
  } else if (placement.in_place && out_sizes.size() == 1 && in_sizes.size() > 1) {
    ins_ = allocate(in_sizes, placement.in);
    outs_ = {ins_[rank_]};
  } else if (placement.in_place && in_sizes.size() == 1 && out_sizes.size() > 1) {
    outs_ = allocate(out_sizes, placement.out);
    ins_ = {outs_[rank_]};
  } else {
    placement_.in_place = false;
    ins_ = allocate(in_sizes, placement.in);
    outs_ = allocate(out_sizes, placement.out);
  }
  for (int to = 0; to < std::ssize(ins_); ++to) fill(ins_[to], input(rank_, to));
}

size_t Trial::block_size(int from, int to) const {
  const size_t width = element_size(call_.dtype);
  if (!is(call_, uneven)) return call_.count * width;
  if (!is(call_, gathers)) from = to;
  if (!is(call_, scatters)) to = from;
  // An alltoallv can be in place only if each pair swaps equal blocks.
  if (call_.seed % 2 == 0 && from > to) std::swap(from, to);
  std::mt19937_64 random(seed_of(call_, from, to));
  return random() % 4 == 0 ? 0 : (call_.count - random() % (call_.count + 1)) * width;
}

Trial::Blocks Trial::allocate(const std::vector<size_t>& sizes, Memory memory) {
  const auto add_buffer = [&](size_t size) {
    return buffers_.emplace_back(size, memory, placement_.skew).bytes();
  };
  Blocks blocks;
  std::span<std::byte> rest;
  if (!is(call_, uneven)) rest = add_buffer(std::reduce(sizes.begin(), sizes.end()));
  for (size_t size : sizes) {
    if (is(call_, uneven)) rest = add_buffer(size);
    blocks.push_back(rest.first(size));
    rest = rest.subspan(size);
  }
  return blocks;
}

double Trial::factor(int rank) const {
  constexpr std::array choices{1.0, -1.0, 2.0, 0.5};
  const size_t usable = element_size(call_.dtype) == 1 ? 2 : choices.size();
  return call_.factors ? choices[(call_.seed + rank) % usable] : 1;
}

Bytes Trial::input(int from, int to) const {
  if (call_.values) return encode(call_.dtype, call_.values(from));
  const uint64_t seed = seed_of(call_, from, is(call_, scatters) ? to : 0);
  const size_t count = std::min(call_.count, pattern_period);
  if (is_floating(call_.dtype) && is(call_, reducing)) {
    return encode(call_.dtype, random_floats(call_, seed, count));
  }
  Bytes bytes = random_bytes(seed, count * element_size(call_.dtype));
  if (call_.dtype == TUTTI_BOOL) {
    for (std::byte& byte : bytes) byte &= std::byte{1};
  }
  return bytes;
}

Bytes Trial::expected(int block, std::span<const int32_t> active) const {
  const auto is_lost = [&](int rank) { return !active.empty() && active[rank] == 0; };
  if (is(call_, gathers) && is_lost(block)) return Bytes(input(block, rank_).size());
  if (!is(call_, reducing)) return input(is(call_, gathers) ? block : call_.root, rank_);
  std::vector<Bytes> inputs;
  for (int from = 0; from < size_; ++from) {
    if (is_lost(from)) continue;
    Bytes& its = inputs.emplace_back(input(from, rank_));
    if (factor(from) == 1) continue;
    std::vector<double> values = decode(call_.dtype, its);
    for (double& value : values) value *= factor(from);
    its = encode(call_.dtype, values);
  }
  return reduce(call_.dtype, call_.op, inputs);
}

tutti_status Trial::post(tutti_work** work, tutti_options options,
                         const std::function<void*(void*)>& relocate) const {
  options.struct_size = sizeof options;
  if (factor(rank_) != 1) {
    options.flags = TUTTI_USE_FACTOR;
    options.factor = factor(rank_);
  }
  // These arrays are freed when this function returns, so an asynchronous call also tests that
  // tutti copies them.
  const Arguments in(ins_, call_.dtype, relocate);
  const Arguments out(outs_, call_.dtype, relocate);
  const size_t count = call_.count;
  const tutti_dtype dtype = call_.dtype;
  const auto invoke = [&](auto function, auto... arguments) {
    return function(comm_, arguments..., &options, work);
  };
  switch (call_.operation) {
    case Operation::allreduce:
      return invoke(tutti_allreduce, in.first(), out.first(), count, dtype, call_.op);
    case Operation::reduce:
      return invoke(tutti_reduce, in.first(), out.first(), count, dtype, call_.op, call_.root);
    case Operation::broadcast:
      return invoke(tutti_broadcast, in.first(), out.first(), count, dtype, call_.root);
    case Operation::barrier:
      return invoke(tutti_barrier);
    case Operation::reduce_scatter:
      return invoke(tutti_reduce_scatter, in.first(), out.first(), count, dtype, call_.op);
    case Operation::allgather:
      return invoke(tutti_allgather, in.first(), out.first(), count, dtype);
    case Operation::alltoall:
      return invoke(tutti_alltoall, in.first(), out.first(), count, dtype);
    case Operation::gather:
      return invoke(tutti_gather, in.first(), out.first(), count, dtype, call_.root);
    case Operation::scatter:
      return invoke(tutti_scatter, in.first(), out.first(), count, dtype, call_.root);
    case Operation::reduce_scatterv:
      return invoke(tutti_reduce_scatterv, in.pointers.data(), in.counts.data(), out.first(),
                    out.counts[0], dtype, call_.op);
    case Operation::allgatherv:
      return invoke(tutti_allgatherv, in.first(), in.counts[0], out.pointers.data(),
                    out.counts.data(), dtype);
    case Operation::alltoallv:
      return invoke(tutti_alltoallv, in.pointers.data(), in.counts.data(), out.pointers.data(),
                    out.counts.data(), dtype);
    case Operation::gatherv:
      return invoke(tutti_gatherv, in.first(), in.counts[0], out.pointers.data(), out.counts.data(),
                    dtype, call_.root);
    case Operation::scatterv:
      return invoke(tutti_scatterv, in.pointers.data(), in.counts.data(), out.first(),
                    out.counts[0], dtype, call_.root);
  }
  fail_rank({__FILE__, __LINE__, "a known operation"});
}

std::string Trial::context() const {
  return fmt::format("{} as rank {} of {}", describe(call_, placement_), rank_, size_);
}

void Trial::verify(std::span<const int32_t> active) const {
  for (int from = 0; from < std::ssize(outs_); ++from) {
    const std::string wrong = difference(call_, outs_[from], expected(from, active));
    RANK_CHECK(wrong.empty(), "{}: in output block {}, {}", context(), from, wrong);
  }
  verify_surroundings();
}

void Trial::verify_poisoned() const {
  using enum Operation;
  const Operation kind = call_.operation;
  const bool is_rooted_copy = kind == broadcast || kind == scatter || kind == scatterv;
  for (int from = 0; from < std::ssize(outs_); ++from) {
    const bool is_own = !reduces(kind) && rank_ == (is_rooted_copy ? call_.root : from);
    const bool is_poisoned =
        std::ranges::count(outs_[from], std::byte{0xff}) == std::ssize(outs_[from]);
    RANK_CHECK(outs_[from].size() < 8 || is_poisoned != is_own, "{}: output block {}", context(),
               from);
  }
  verify_surroundings();
}

void Trial::verify_surroundings() const {
  for (int to = 0; to < std::ssize(ins_); ++to) {
    const bool is_output =
        std::ranges::any_of(outs_, [&](auto out) { return out.data() == ins_[to].data(); });
    RANK_CHECK(is_output || holds(ins_[to], input(rank_, to)), "{}: input block {}", context(), to);
  }
  for (const Buffer& buffer : buffers_) RANK_CHECK(buffer.guards_intact(), "{}", context());
}

void Trial::spoil() const {
  for (const Buffer& buffer : buffers_) std::ranges::fill(buffer.bytes(), std::byte{0x5b});
}

std::span<const std::byte> Trial::output() const {
  return outs_.empty() ? std::span<std::byte>() : outs_[0];
}

void check(const Rank& me, const Call& call, const Placement& placement, tutti_comm* comm) {
  me.note(describe(call, placement));
  const Trial trial(comm != nullptr ? comm : me.comm, call, placement);
  RANK_OK(trial.post());
  trial.verify();
}

tutti_status finish(tutti_work* work) {
  const tutti_status status = tutti_work_wait(work);
  RANK_OK(tutti_work_release(work));
  return status;
}

std::vector<JobOptions> on_each_transport(int size, const Settings& settings) {
  const auto allowing = [&](const char* transports) {
    JobOptions job{.size = size, .settings = settings};
    job.settings["transports"] = transports;
    return job;
  };
  if (const char* module = std::getenv("TRANSPORT_UNDER_TEST")) return {allowing(module)};
  JobOptions mixed = allowing("shm,tcp");
  mixed.before_init = [](Rank& me) {
    if (me.rank == 1) me.settings["transports"] = "tcp";
  };
  std::vector<JobOptions> jobs{allowing("shm"), allowing("tcp")};
  if (size > 2) jobs.push_back(mixed);
  jobs.push_back({.size = size, .settings = settings, .threads = true});
  return jobs;
}

std::vector<JobOptions> with_each_algorithm(int size) {
  std::vector<JobOptions> jobs;
  for (const char* algorithm : {"auto", "direct", "one_shot", "two_shot", "ring", "tree", "halving",
                                "double_tree", "hierarchical"}) {
    std::ranges::move(on_each_transport(size, {{"algorithm", algorithm}}),
                      std::back_inserter(jobs));
  }
  return jobs;
}

}  // namespace tutti::testing
