// Every operation takes (source, target, dtype, its own arguments, options, post). A buffer is a
// span, the tuple (address, bytes, owner), or None; the uneven forms take a list with one for each
// rank. Counts come from the spans, which are checked against each other here, so that no mistake
// about a shape further up can make the library touch memory outside them. The owner of CUDA memory
// is a GpuOwner.
#include "python/core/operations.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <array>

#include "python/core/buffer_set.hpp"
#include "python/core/streams.hpp"

namespace tutti::python {
namespace {

using namespace nb::literals;

constexpr size_t large_bytes = 128 << 10;

class Batch {
 public:
  explicit Batch(Communicator& comm) : comm_(comm) {
    check(comm.ordered_call([&](tutti_comm* raw) { return tutti_batch_create(raw, &handle_); }));
  }
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() { tutti_batch_destroy(handle_); }

  tutti_batch* add(nb::handle source, nb::handle target, nb::handle active) {
    buffers_.append(nb::make_tuple(source, target, active));
    return handle_;
  }

  nb::object start(bool post) {
    const auto call = [&](tutti_comm*, tutti_work** work) {
      return tutti_batch_post(handle_, work);
    };
    nb::object work = comm_.start(post, call, std::exchange(buffers_, {}));
    if (!work.is_none()) nb::cast<Work&>(work).posted().watch();
    return work;
  }

 private:
  Communicator& comm_;
  tutti_batch* handle_ = nullptr;
  nb::list buffers_;
};

struct Options {
  std::optional<double> timeout;
  std::string label;
  std::optional<double> factor;
  Batch* batch;
  nb::object active;  // the span of the mask that a collective on a GPU writes, or None
  bool timeout_from_wait;
};

struct Blocks {
  std::vector<void*> addresses;
  std::vector<size_t> counts;
};

struct Buffer {
  void* address = nullptr;
  std::optional<size_t> count;  // none if this rank has no such buffer
};

[[noreturn]] void refuse(const std::string& text) { fail(TUTTI_INVALID_ARGUMENT, text); }

// The buffers, dtype and options of one operation, and the code that starts it.
class Call {
 public:
  Call(Communicator& comm, nb::handle source, nb::handle target, int type, const Options* options,
       bool post)
      : dtype(static_cast<tutti_dtype>(type)),
        comm_(comm),
        source_(source),
        target_(target),
        active_(options != nullptr ? nb::handle(options->active) : nb::handle(Py_None)),
        post_(post) {
    buffers_.add(source);
    buffers_.add(target);
    buffers_.add(active_);
    options_ = buffers_.options();
    if (options == nullptr) return;
    // The library would take 0 for no timeout at all.
    if (options->timeout && !(options->timeout > 0)) refuse("timeout must be above 0 seconds");
    options_.timeout = options->timeout.value_or(0);
    if (!options->label.empty()) options_.label = c_string(options->label, "the label");
    options_.flags = (options->factor ? TUTTI_USE_FACTOR : 0) |
                     (options->timeout_from_wait ? TUTTI_TIMEOUT_FROM_WAIT : 0);
    options_.factor = options->factor.value_or(0);
    const Buffer mask = buffer(active_, TUTTI_INT32);
    if (mask.count && *mask.count != ranks()) {
      refuse("active has " + std::to_string(*mask.count) + " elements, but the group has " +
             std::to_string(ranks()) + " ranks");
    }
    options_.active = static_cast<int32_t*>(mask.address);
    if (options->batch != nullptr) options_.batch = options->batch->add(source, target, active_);
  }

  const tutti_dtype dtype;

  [[nodiscard]] Buffer in() const { return buffer(source_, dtype); }
  [[nodiscard]] Buffer out() const { return buffer(target_, dtype); }
  [[nodiscard]] Blocks ins() const { return blocks(source_); }
  [[nodiscard]] Blocks outs() const { return blocks(target_); }

  // The count of one block, where the input holds `in_blocks` of them and the output `out_blocks`.
  static size_t block(const Buffer& in, size_t in_blocks, const Buffer& out, size_t out_blocks) {
    const size_t count = in.count ? *in.count / in_blocks : out.count.value_or(0) / out_blocks;
    if (in.count && *in.count != count * in_blocks) {
      refuse("the input's " + std::to_string(*in.count) + " elements do not divide among " +
             std::to_string(in_blocks) + " ranks");
    }
    if (out.count && *out.count != count * out_blocks) {
      refuse("the output has " + std::to_string(*out.count) + " elements, but needs " +
             std::to_string(count * out_blocks));
    }
    return count;
  }

  // Calls function(comm, arguments..., options, work).
  nb::object operator()(auto function, auto... arguments) const {
    return start(OpKind::collective, function, arguments...);
  }

  nb::object start(OpKind kind, auto function, auto... arguments) const {
    buffers_.claim_copies([&](const StridedCopy& copy, const nb::object& owner) {
      // An input may be the output of a collective that is still running.
      const auto earlier = kind == OpKind::collective ? comm_.last_running() : nullptr;
      if (earlier == nullptr) {
        const WithoutGil without_gil;
        return copy();
      }
      earlier->buffers = nb::make_tuple(earlier->buffers, owner);
      earlier->on_end([copy](bool /*succeeded*/) { copy(); });
    });
    const auto call = [&](tutti_comm* comm, tutti_work** work) {
      return function(comm, arguments..., &options_, work);
    };
    nb::object work = comm_.start(post_ || buffers_.is_blocking(), call, source_, target_, active_);
    if (work.is_none()) {
      if (options_.memory == TUTTI_MEMORY_CUDA) comm_.uses_streams = true;
    } else {
      PostedOp& posted = nb::cast<Work&>(work).posted();
      posted.kind = kind;
      posted.is_captured = options_.memory == TUTTI_MEMORY_CUDA && is_capturing(options_.stream);
      if (posted.is_captured) comm_.uses_streams = true;
      // The progress thread is woken for large work anyway, whose arrays are worth freeing early.
      if (buffers_.host_bytes() > large_bytes) posted.watch();
    }
    if (post_ || !buffers_.is_blocking()) return work;
    nb::cast<Work&>(work).wait(std::nullopt);
    return nb::none();
  }

  [[nodiscard]] size_t ranks() const { return comm_.size; }

 private:
  static Buffer buffer(nb::handle span, tutti_dtype type) {
    // In the order of tutti_dtype.
    constexpr std::array<size_t, 17> widths{1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 1, 1, 8, 16};
    if (span.is_none()) return {};
    const auto fields = nb::cast<nb::tuple>(span);
    return {reinterpret_cast<void*>(nb::cast<uintptr_t>(fields[0])),
            nb::cast<size_t>(fields[1]) / widths.at(type)};
  }

  [[nodiscard]] Blocks blocks(nb::handle spans) const {
    Blocks result;
    if (spans.is_none()) return result;
    for (const nb::handle span : spans) {
      const Buffer one = buffer(span, dtype);
      result.addresses.push_back(one.address);
      result.counts.push_back(one.count.value_or(0));
    }
    if (result.counts.size() != ranks()) {
      refuse("a list has " + std::to_string(result.counts.size()) + " entries, but the group has " +
             std::to_string(ranks()) + " ranks");
    }
    return result;
  }

  Communicator& comm_;
  nb::handle source_;
  nb::handle target_;
  nb::handle active_;
  bool post_;
  BufferSet buffers_;
  tutti_options options_;
};

tutti_op op_of(int op) { return static_cast<tutti_op>(op); }

nb::object allreduce(const Call& call, int op) {
  const Buffer in = call.in(), out = call.out();
  return call(tutti_allreduce, in.address, out.address, Call::block(in, 1, out, 1), call.dtype,
              op_of(op));
}

nb::object reduce(const Call& call, int op, int root) {
  const Buffer in = call.in(), out = call.out();
  return call(tutti_reduce, in.address, out.address, Call::block(in, 1, out, 1), call.dtype,
              op_of(op), root);
}

nb::object broadcast(const Call& call, int root) {
  const Buffer in = call.in(), out = call.out();
  return call(tutti_broadcast, in.address, out.address, Call::block(in, 1, out, 1), call.dtype,
              root);
}

nb::object barrier(const Call& call) { return call(tutti_barrier); }

nb::object reduce_scatter(const Call& call, int op) {
  const Buffer in = call.in(), out = call.out();
  return call(tutti_reduce_scatter, in.address, out.address, Call::block(in, call.ranks(), out, 1),
              call.dtype, op_of(op));
}

nb::object allgather(const Call& call) {
  const Buffer in = call.in(), out = call.out();
  return call(tutti_allgather, in.address, out.address, Call::block(in, 1, out, call.ranks()),
              call.dtype);
}

nb::object alltoall(const Call& call) {
  const Buffer in = call.in(), out = call.out();
  return call(tutti_alltoall, in.address, out.address,
              Call::block(in, call.ranks(), out, call.ranks()), call.dtype);
}

nb::object gather(const Call& call, int root) {
  const Buffer in = call.in(), out = call.out();
  return call(tutti_gather, in.address, out.address, Call::block(in, 1, out, call.ranks()),
              call.dtype, root);
}

nb::object reduce_scatterv(const Call& call, int op) {
  const Blocks ins = call.ins();
  const Buffer out = call.out();
  return call(tutti_reduce_scatterv, ins.addresses.data(), ins.counts.data(), out.address,
              out.count.value_or(0), call.dtype, op_of(op));
}

nb::object allgatherv(const Call& call) {
  const Buffer in = call.in();
  const Blocks outs = call.outs();
  return call(tutti_allgatherv, in.address, in.count.value_or(0), outs.addresses.data(),
              outs.counts.data(), call.dtype);
}

nb::object alltoallv(const Call& call) {
  const Blocks ins = call.ins(), outs = call.outs();
  return call(tutti_alltoallv, ins.addresses.data(), ins.counts.data(), outs.addresses.data(),
              outs.counts.data(), call.dtype);
}

nb::object gatherv(const Call& call, int root) {
  const Buffer in = call.in();
  const Blocks outs = call.outs();
  return call(tutti_gatherv, in.address, in.count.value_or(0), outs.addresses.data(),
              outs.counts.data(), call.dtype, root);
}

nb::object scatterv(const Call& call, int root) {
  const Blocks ins = call.ins();
  const Buffer out = call.out();
  return call(tutti_scatterv, ins.addresses.data(), ins.counts.data(), out.address,
              out.count.value_or(0), call.dtype, root);
}

nb::object send(const Call& call, int peer, uint64_t tag) {
  const Buffer in = call.in();
  return call.start(OpKind::send, tutti_send, in.address, in.count.value_or(0), call.dtype, peer,
                    tag);
}

nb::object recv(const Call& call, int peer, uint64_t tag) {
  const Buffer out = call.out();
  return call.start(OpKind::receive, tutti_recv, out.address, out.count.value_or(0), call.dtype,
                    peer, tag);
}

// A probe's target receives the count and the type of the message.
nb::object probe(const Call& call, int peer, uint64_t tag) {
  const Buffer out = call.out();
  if (call.dtype != TUTTI_UINT64 || out.count != 2) refuse("a probe needs 2 x uint64");
  auto* answer = static_cast<size_t*>(out.address);
  return call.start(OpKind::receive, tutti_probe, answer,
                    reinterpret_cast<tutti_dtype*>(answer + 1), peer, tag);
}

template <class>
nb::arg unnamed() {
  return nb::arg();
}

template <class... Arguments>
void bind(nb::class_<Communicator>& communicator, const char* name,
          nb::object (*operation)(const Call&, Arguments...)) {
  communicator.def(
      name,
      [operation](Communicator& comm, nb::handle source, nb::handle target, int dtype,
                  Arguments... arguments, const Options* options, bool post) {
        return operation(Call(comm, source, target, dtype, options, post), arguments...);
      },
      nb::arg().none(), nb::arg().none(), nb::arg(), unnamed<Arguments>()..., nb::arg().none(),
      nb::arg());
}

}  // namespace

void bind_operations(nb::module_& module, nb::class_<Communicator>& communicator) {
  nb::class_<Batch>(module, "Batch")
      .def(nb::init<Communicator&>(), nb::keep_alive<1, 2>())
      .def("start", &Batch::start);
  nb::class_<GpuOwner>(module, "GpuOwner")
      .def(nb::init<nb::object, uintptr_t, bool>(), "array"_a, "stream"_a, "blocking"_a);
  nb::class_<StagedInput>(module, "StagedInput").def(nb::init<nb::object, StridedCopy>());
  nb::class_<Options>(module, "Options")
      .def(nb::init<std::optional<double>, std::string, std::optional<double>, Batch*, nb::object,
                    bool>(),
           "timeout"_a = nb::none(), "label"_a = "", "factor"_a = nb::none(),
           "batch"_a = nb::none(), "active"_a = nb::none(), "timeout_from_wait"_a = false,
           nb::keep_alive<1, 5>());

  bind(communicator, "allreduce", allreduce);
  bind(communicator, "reduce", reduce);
  bind(communicator, "broadcast", broadcast);
  bind(communicator, "barrier", barrier);
  bind(communicator, "reduce_scatter", reduce_scatter);
  bind(communicator, "allgather", allgather);
  bind(communicator, "alltoall", alltoall);
  bind(communicator, "gather", gather);
  bind(communicator, "reduce_scatterv", reduce_scatterv);
  bind(communicator, "allgatherv", allgatherv);
  bind(communicator, "alltoallv", alltoallv);
  bind(communicator, "gatherv", gatherv);
  bind(communicator, "scatterv", scatterv);
  bind(communicator, "send", send);
  bind(communicator, "recv", recv);
  bind(communicator, "probe", probe);
}

}  // namespace tutti::python
