// libtutti_fused is loaded at its first use, since it may be absent, and oneDNN is large. Matrices
// are dense, and come as spans: tutti/_fused.py has checked their shapes, and holds them.
#include "python/core/fused.hpp"

#include <dlfcn.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <tutti/fused.h>

#include "python/core/buffer_set.hpp"
#include "python/core/streams.hpp"

namespace tutti::python {
namespace {

void* find_fused(const char* name) {
  void* const library = dlopen("libtutti_fused.so.0", RTLD_NOW);
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function != nullptr) return function;
  fail(TUTTI_UNSUPPORTED,
       std::string("the fused product needs a tutti that was built with oneDNN, and OpenMP: ") +
           dlerror());
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name.
#define TUTTI_LOADED(name) decltype(&::name) name = decltype(name)(find_fused(#name))
struct FusedLibrary {
  TUTTI_LOADED(tutti_fused_create);
  TUTTI_LOADED(tutti_fused_status);
  TUTTI_LOADED(tutti_fused_destroy);
  TUTTI_LOADED(tutti_weights_create);
  TUTTI_LOADED(tutti_weights_destroy);
  TUTTI_LOADED(tutti_matmul_reduce_scatter);
};
#undef TUTTI_LOADED

// The GIL guards `library`. A static initializer's lock could be held by a thread that waits for
// the GIL.
const FusedLibrary& fused_library() {
  static std::optional<FusedLibrary> library;
  if (!library) library = FusedLibrary();
  return *library;
}

template <class T = void>
T* start_of(nb::handle span) {
  return span.is_none() ? nullptr : reinterpret_cast<T*>(nb::cast<uintptr_t>(span[0]));
}

class Weights {
 public:
  Weights(size_t k, size_t n, int dtype, nb::handle b, bool transposed) {
    BufferSet buffers;
    buffers.add(b);
    buffers.copy_inputs();
    const tutti_options options = buffers.options();
    const tutti_matmul matmul{.struct_size = sizeof matmul,
                              .k = k,
                              .n = n,
                              .b = start_of(b),
                              .dtype = tutti_dtype(dtype),
                              .b_transposed = transposed};
    check(call_without_gil(
        [&] { return library_.tutti_weights_create(&matmul, &options, &handle_); }));
    if (buffers.is_blocking()) synchronize_stream(options.stream);
  }
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;
  // On a GPU the destructor waits for the device, and so perhaps for a rank that is another thread.
  ~Weights() {
    const WithoutGil without_gil;
    library_.tutti_weights_destroy(handle_);
  }

  [[nodiscard]] const tutti_weights* get() const { return handle_; }

 private:
  const FusedLibrary& library_ = fused_library();
  tutti_weights* handle_ = nullptr;
};

// The first call is collective: it splits `comm`. A split has no timeout or label of its own, so a
// barrier goes first.
tutti_fused* fused_of(Communicator& comm, double timeout) {
  if (comm.fused != nullptr) return comm.fused;
  const FusedLibrary& library = fused_library();
  const tutti_options first{
      .struct_size = sizeof first, .timeout = timeout, .label = "first matmul_reduce_scatter"};
  tutti_fused* fused = nullptr;
  const tutti_status status = comm.ordered_call([&](tutti_comm* raw) {
    const tutti_status met = tutti_barrier(raw, &first, nullptr);
    return met != TUTTI_OK ? met : library.tutti_fused_create(raw, nullptr, &fused);
  });
  if (fused != nullptr) comm.fused = fused;
  comm.destroy_fused = library.tutti_fused_destroy;
  check(status);
  return fused;
}

void matmul_reduce_scatter(Communicator& comm, std::array<size_t, 3> lengths, const nb::list& spans,
                           std::array<int, 3> dtypes, const Weights* weights, bool transposed,
                           int bias_place, int mode, size_t tiles, std::optional<double> timeout,
                           const std::string& label) {
  BufferSet buffers;
  buffers.add(spans);
  buffers.copy_inputs();
  const auto [a, b, out, bias, row_scale, column_scale] =
      nb::cast<std::array<nb::object, 6>>(spans);
  const tutti_matmul matmul{.struct_size = sizeof matmul,
                            .m = lengths[0],
                            .k = lengths[1],
                            .n = lengths[2],
                            .a = start_of(a),
                            .b = start_of(b),
                            .weights = weights != nullptr ? weights->get() : nullptr,
                            .out = start_of(out),
                            .bias = start_of(bias),
                            .row_scale = start_of<float>(row_scale),
                            .column_scale = start_of<float>(column_scale),
                            .dtype = tutti_dtype(dtypes[0]),
                            .out_dtype = tutti_dtype(dtypes[1]),
                            .bias_dtype = tutti_dtype(dtypes[2]),
                            .bias_place = tutti_bias_place(bias_place),
                            .mode = tutti_fused_mode(mode),
                            .b_transposed = transposed,
                            .tiles = tiles};
  if (timeout && !(timeout > 0)) fail(TUTTI_INVALID_ARGUMENT, "timeout must be above 0 seconds");
  tutti_options options = buffers.options();
  options.timeout = timeout.value_or(0);
  options.label = c_string(label, "the label");
  // A product holds the scratch memory while it waits, and cannot be finished by another thread.
  static bool main_thread_multiplies = false;
  if (in_signal_handler() && main_thread_multiplies) {
    fail(TUTTI_INVALID_ARGUMENT, "a signal handler cannot make a fused product during another");
  }
  const std::unique_ptr<bool, void (*)(bool*)> multiplying(
      on_main_thread() ? &(main_thread_multiplies = true) : nullptr,
      [](bool* flag) { *flag = false; });
  tutti_fused* const fused = fused_of(comm, options.timeout);
  const auto call = fused_library().tutti_matmul_reduce_scatter;
  check(comm.ordered_call([&](tutti_comm*) { return call(fused, &matmul, &options); }));
  // A fused call has no handle, so a caller that blocks waits for the stream.
  const bool blocks = buffers.is_blocking() && !is_capturing(options.stream);
  comm.fused_is_unchecked = options.memory == TUTTI_MEMORY_CUDA && !blocks;
  comm.uses_streams = comm.uses_streams || comm.fused_is_unchecked;
  if (!blocks) return;
  synchronize_stream(options.stream);
  const auto status = fused_library().tutti_fused_status;
  check(comm.ordered_call([&](tutti_comm*) { return status(fused); }));
}

}  // namespace

void bind_fused(nb::module_& module, nb::class_<Communicator>& communicator) {
  using namespace nb::literals;
  nb::class_<Weights>(module, "Weights").def(nb::init<size_t, size_t, int, nb::handle, bool>());
  communicator.def("matmul_reduce_scatter", matmul_reduce_scatter, "lengths"_a, "spans"_a,
                   "dtypes"_a, "weights"_a.none(), "transposed"_a, "bias_place"_a, "mode"_a,
                   "tiles"_a, "timeout"_a = nb::none(), "label"_a = "");
}

}  // namespace tutti::python
