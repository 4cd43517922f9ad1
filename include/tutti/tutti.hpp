// A header-only C++20 wrapper over the C ABI: handles own their objects, buffers are ranges whose
// sizes and types are checked, and failures are exceptions. docs/reference/cpp-api.md is the
// reference.
#pragma once

#include <tutti/tutti.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <complex>
#include <initializer_list>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tutti {
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(tutti_status status, const std::string& text, int rank = -1, bool is_earlier = false)
      : runtime_error(text), status_(status), rank_(rank), is_earlier_(is_earlier) {}
  tutti_status status() const { return status_; }
  // As tutti_last_error_rank and tutti_last_error_is_earlier.
  int rank() const { return rank_; }
  bool is_earlier() const { return is_earlier_; }

 private:
  tutti_status status_;
  int rank_;
  bool is_earlier_;
};

inline void throw_if_failed(tutti_status status) {
  if (status == TUTTI_OK) return;
  throw Error(status, tutti_last_error(), tutti_last_error_rank(),
              tutti_last_error_is_earlier() != 0);
}

namespace detail {

template <class T, auto Destroy>
using Handle = std::unique_ptr<T, std::integral_constant<decltype(Destroy), Destroy>>;

// Calls a function whose last parameter receives its result.
template <class Result>
Result result_of(auto function, auto... arguments) {
  Result result{};
  throw_if_failed(function(arguments..., &result));
  return result;
}

// A C callback whose context is a callable.
template <class Callback, class Code>
void forward_to(void* context, Code code, const char* text) noexcept {
  (*static_cast<Callback*>(context))(code, text);
}

inline void require(bool holds, const char* text) {
  if (!holds) throw Error(TUTTI_INVALID_ARGUMENT, text);
}

}  // namespace detail

// Specialise it for a type of your own, such as a float16 class.
template <class T>
inline constexpr tutti_dtype dtype_of = [] {
  static_assert(std::is_integral_v<T>, "specialise tutti::dtype_of for this type");
  return tutti_dtype((std::is_signed_v<T> ? TUTTI_INT8 : TUTTI_UINT8) +
                     std::countr_zero(sizeof(T)));
}();
template <>
inline constexpr tutti_dtype dtype_of<bool> = TUTTI_BOOL;
template <>
inline constexpr tutti_dtype dtype_of<std::byte> = TUTTI_UINT8;
template <>
inline constexpr tutti_dtype dtype_of<float> = TUTTI_FLOAT32;
template <>
inline constexpr tutti_dtype dtype_of<double> = TUTTI_FLOAT64;
template <>
inline constexpr tutti_dtype dtype_of<std::complex<float>> = TUTTI_COMPLEX64;
template <>
inline constexpr tutti_dtype dtype_of<std::complex<double>> = TUTTI_COMPLEX128;

// A buffer that an operation uses. A temporary container does not convert, since it would be gone
// before asynchronous work is done. `{}` stands for a buffer that this rank does not use.
template <class Void>
struct View {
  View() = default;
  View(Void* start, size_t elements, tutti_dtype type)
      : data(start), count(elements), dtype(type) {}
  template <std::ranges::borrowed_range Range>
  View(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload): a View is no range
      : View(std::ranges::data(range), std::ranges::size(range),
             dtype_of<std::ranges::range_value_t<Range>>) {}

  Void* data = nullptr;
  size_t count = 0;
  tutti_dtype dtype = TUTTI_UINT8;
};
using In = View<const void>;
using Out = View<void>;

// One buffer for each rank, from a range of ranges.
template <class Void>
struct Views {
  Views() = default;
  template <std::ranges::borrowed_range Ranges>
  Views(Ranges&& ranges) {  // NOLINT(bugprone-forwarding-reference-overload): likewise
    for (View<Void> view : ranges) {
      detail::require(data.empty() || view.dtype == dtype, "the blocks differ in type");
      data.push_back(view.data);
      counts.push_back(view.count);
      dtype = view.dtype;
    }
  }

  std::vector<Void*> data;
  std::vector<size_t> counts;
  tutti_dtype dtype = TUTTI_UINT8;
};
using Ins = Views<const void>;
using Outs = Views<void>;

using Seconds = std::chrono::duration<double>;

struct Options {
  Seconds timeout{};
  const char* label = nullptr;
  std::optional<double> factor;
  tutti_memory memory = TUTTI_MEMORY_HOST;
  void* stream = nullptr;
  // CUDA memory with an entry for each rank, in which a collective writes its mask.
  std::span<int32_t> active;
};

// What a probe finds.
struct Envelope {
  size_t count = 0;
  tutti_dtype dtype = TUTTI_UINT8;
};

// Its destructor waits, so that an exception does not free a buffer under running work.
class [[nodiscard]] Work {
 public:
  explicit Work(tutti_work* work) : work_(work) {}
  tutti_work* get() const { return work_.get(); }

  bool test() const { return detail::result_of<int>(tutti_work_test, get()) != 0; }
  void wait() const { throw_if_failed(tutti_work_wait(get())); }
  bool wait_for(Seconds limit) const {
    return detail::result_of<int>(tutti_work_wait_for, get(), limit.count()) != 0;
  }
  // Keeps `callback` until it has run as callback(status, text). It must not throw or block.
  template <class Callback>
  void on_done(Callback callback) const {
    auto kept = std::make_unique<Callback>(std::move(callback));
    const auto call = [](void* context, tutti_status status, const char* text) noexcept {
      (*std::unique_ptr<Callback>(static_cast<Callback*>(context)))(status, text);
    };
    throw_if_failed(tutti_work_on_done(get(), call, kept.get()));
    static_cast<void>(kept.release());
  }
  // Gives up the handle without waiting.
  void detach() { throw_if_failed(tutti_work_release(work_.release())); }

 private:
  struct Finish {
    void operator()(tutti_work* work) const {
      tutti_work_wait(work);
      tutti_work_release(work);
    }
  };
  std::unique_ptr<tutti_work, Finish> work_;
};

// The operations, written once for the three ways to start them: Comm blocks, Async returns a
// Work, and Batch collects. `Starter` provides get() and start().
template <class Starter>
class Operations {
 public:
  auto allreduce(In in, Out out, tutti_op op = TUTTI_SUM, const Options& options = {}) const {
    match(in, out, in.count == out.count);
    return call(tutti_allreduce, options, in.data, out.data, in.count, in.dtype, op);
  }
  auto reduce(In in, Out out, tutti_op op, int root, const Options& options = {}) const {
    if (is(root)) match(in, out, in.count == out.count);
    return call(tutti_reduce, options, in.data, out.data, in.count, in.dtype, op, root);
  }
  auto broadcast(In in, Out out, int root, const Options& options = {}) const {
    if (is(root)) match(in, out, in.count == out.count);
    return call(tutti_broadcast, options, in.data, out.data, out.count, out.dtype, root);
  }
  auto barrier(const Options& options = {}) const { return call(tutti_barrier, options); }

  auto reduce_scatter(In in, Out out, tutti_op op = TUTTI_SUM, const Options& options = {}) const {
    match(in, out, in.count == out.count * ranks());
    return call(tutti_reduce_scatter, options, in.data, out.data, out.count, in.dtype, op);
  }
  auto allgather(In in, Out out, const Options& options = {}) const {
    match(in, out, in.count * ranks() == out.count);
    return call(tutti_allgather, options, in.data, out.data, in.count, in.dtype);
  }
  auto alltoall(In in, Out out, const Options& options = {}) const {
    match(in, out, in.count == out.count && in.count % ranks() == 0);
    return call(tutti_alltoall, options, in.data, out.data, in.count / ranks(), in.dtype);
  }
  auto gather(In in, Out out, int root, const Options& options = {}) const {
    if (is(root)) match(in, out, in.count * ranks() == out.count);
    return call(tutti_gather, options, in.data, out.data, in.count, in.dtype, root);
  }
  auto scatter(In in, Out out, int root, const Options& options = {}) const {
    if (is(root)) match(in, out, in.count == out.count * ranks());
    return call(tutti_scatter, options, in.data, out.data, out.count, out.dtype, root);
  }

  auto reduce_scatterv(const Ins& ins, Out out, tutti_op op = TUTTI_SUM,
                       const Options& options = {}) const {
    match(ins, out, ins.data.size() == ranks());
    return call(tutti_reduce_scatterv, options, ins.data.data(), ins.counts.data(), out.data,
                out.count, out.dtype, op);
  }
  auto allgatherv(In in, const Outs& outs, const Options& options = {}) const {
    match(in, outs, outs.data.size() == ranks());
    return call(tutti_allgatherv, options, in.data, in.count, outs.data.data(), outs.counts.data(),
                in.dtype);
  }
  auto alltoallv(const Ins& ins, const Outs& outs, const Options& options = {}) const {
    match(ins, outs, ins.data.size() == ranks() && outs.data.size() == ranks());
    return call(tutti_alltoallv, options, ins.data.data(), ins.counts.data(), outs.data.data(),
                outs.counts.data(), ins.dtype);
  }
  auto gatherv(In in, const Outs& outs, int root, const Options& options = {}) const {
    if (is(root)) match(in, outs, outs.data.size() == ranks());
    return call(tutti_gatherv, options, in.data, in.count, outs.data.data(), outs.counts.data(),
                in.dtype, root);
  }
  auto scatterv(const Ins& ins, Out out, int root, const Options& options = {}) const {
    if (is(root)) match(ins, out, ins.data.size() == ranks());
    return call(tutti_scatterv, options, ins.data.data(), ins.counts.data(), out.data, out.count,
                out.dtype, root);
  }

  auto send(In in, int peer, uint64_t tag = 0, const Options& options = {}) const {
    return call(tutti_send, options, in.data, in.count, in.dtype, peer, tag);
  }
  auto recv(Out out, int peer, uint64_t tag = 0, const Options& options = {}) const {
    return call(tutti_recv, options, out.data, out.count, out.dtype, peer, tag);
  }
  auto probe(Envelope& found, int peer, uint64_t tag = 0, const Options& options = {}) const {
    return call(tutti_probe, options, &found.count, &found.dtype, peer, tag);
  }

 private:
  const Starter& starter() const { return static_cast<const Starter&>(*this); }
  size_t ranks() const { return tutti_comm_size(starter().get()); }
  bool is(int rank) const { return tutti_comm_rank(starter().get()) == rank; }

  static void match(const auto& in, const auto& out, bool sizes_fit) {
    detail::require(sizes_fit, "the sizes of in and out do not fit the operation and the ranks");
    detail::require(in.dtype == out.dtype, "in and out differ in type");
  }

  auto call(auto function, const Options& given, auto... arguments) const {
    detail::require(given.active.empty() || given.active.size() == ranks(),
                    "active must have an entry for each rank");
    const tutti_options options{.struct_size = sizeof options,
                                .timeout = given.timeout.count(),
                                .label = given.label,
                                .batch = nullptr,
                                .stream = given.stream,
                                .memory = given.memory,
                                .flags = given.factor ? TUTTI_USE_FACTOR : 0,
                                .factor = given.factor.value_or(0),
                                .active = given.active.empty() ? nullptr : given.active.data()};
    return starter().start(options, function, starter().get(), arguments...);
  }
};

// The operations of a communicator, each returning a Work.
class Async : public Operations<Async> {
 public:
  explicit Async(tutti_comm* comm) : comm_(comm) {}
  tutti_comm* get() const { return comm_; }

 private:
  friend Operations;
  static Work start(const tutti_options& options, auto function, auto... arguments) {
    return Work(detail::result_of<tutti_work*>(function, arguments..., &options));
  }

  tutti_comm* comm_;
};

class Batch : public Operations<Batch> {
 public:
  explicit Batch(tutti_comm* comm)
      : comm_(comm), batch_(detail::result_of<tutti_batch*>(tutti_batch_create, comm)) {}
  tutti_comm* get() const { return comm_; }

  // Both start the operations that were added, and leave the batch empty. `run` blocks.
  void run() const { throw_if_failed(tutti_batch_post(batch_.get(), nullptr)); }
  Work post() const { return Work(detail::result_of<tutti_work*>(tutti_batch_post, batch_.get())); }

 private:
  friend Operations;
  void start(tutti_options options, auto function, auto... arguments) const {
    options.batch = batch_.get();
    throw_if_failed(function(arguments..., &options, nullptr));
  }

  tutti_comm* comm_;
  detail::Handle<tutti_batch, tutti_batch_destroy> batch_;
};

// Whatever is passed by reference must outlive the config and the communicators made from it.
class Config {
 public:
  Config() : config_(detail::result_of<tutti_config*>(tutti_config_create)) {}
  Config(std::initializer_list<std::pair<std::string, std::string>> settings) : Config() {
    for (const auto& [key, value] : settings) set(key, value);
  }
  tutti_config* get() const { return config_.get(); }

  void set(const std::string& key, const std::string& value) {
    throw_if_failed(tutti_config_set(get(), key.c_str(), value.c_str()));
  }
  void set_store(const tutti_store& store) {
    throw_if_failed(tutti_config_set_store(get(), &store));
  }
  template <class Callback>
  void set_interrupt(Callback& is_interrupted) {
    const auto ask = [](void* context) noexcept -> int {
      return (*static_cast<Callback*>(context))();
    };
    throw_if_failed(tutti_config_set_interrupt(get(), ask, &is_interrupted));
  }
  std::string create_ticket() const {
    std::array<char, TUTTI_TICKET_SIZE> ticket{};
    throw_if_failed(tutti_ticket_create(get(), ticket.data(), ticket.size()));
    return ticket.data();
  }
  std::string create_unique_id() const {
    std::array<char, TUTTI_UNIQUE_ID_SIZE> id{};
    throw_if_failed(tutti_unique_id_create(get(), id.data(), id.size()));
    return id.data();
  }

 private:
  detail::Handle<tutti_config, tutti_config_destroy> config_;
};

class Comm : public Operations<Comm> {
 public:
  explicit Comm(const Config& config = {})
      : comm_(detail::result_of<tutti_comm*>(tutti_comm_init, config.get())) {}
  explicit Comm(tutti_comm* adopted) : comm_(adopted) {}
  // Threads as ranks.
  static std::vector<Comm> init_all(int size, const Config& config = {}) {
    std::vector<tutti_comm*> comms(std::max(size, 1));
    throw_if_failed(tutti_comm_init_all(config.get(), size, comms.data()));
    return {comms.begin(), comms.end()};
  }
  tutti_comm* get() const { return comm_.get(); }

  int rank() const { return tutti_comm_rank(get()); }
  int size() const { return tutti_comm_size(get()); }
  Async async() const { return Async(get()); }
  Batch batch() const { return Batch(get()); }
  // Gives nothing for a negative color.
  std::optional<Comm> split(int color, int key = 0, const Config& config = {}) const {
    auto* part = detail::result_of<tutti_comm*>(tutti_comm_split, get(), color, key, config.get());
    return part != nullptr ? std::optional(Comm(part)) : std::nullopt;
  }
  Comm create_group(std::span<const int> ranks, uint64_t tag, const Config& config = {}) const {
    return Comm(detail::result_of<tutti_comm*>(tutti_comm_create_group, get(), ranks.data(),
                                               static_cast<int>(ranks.size()), tag, config.get()));
  }
  Comm shrink(const Config& config = {}) const {
    return Comm(detail::result_of<tutti_comm*>(tutti_comm_shrink, get(), config.get()));
  }
  Comm shrink_to(std::span<const int> ranks, const Config& config = {}) const {
    return Comm(detail::result_of<tutti_comm*>(tutti_comm_shrink_to, get(), ranks.data(),
                                               static_cast<int>(ranks.size()), config.get()));
  }
  // 1 for each rank that a replacement has taken.
  std::vector<int32_t> admit() const {
    std::vector<int32_t> admitted(size());
    throw_if_failed(tutti_comm_admit(get(), admitted.data()));
    return admitted;
  }
  std::string ticket() const {
    std::array<char, TUTTI_TICKET_SIZE> ticket{};
    throw_if_failed(tutti_comm_ticket(get(), ticket.data(), ticket.size()));
    return ticket.data();
  }

  std::string setting(const std::string& key) const {
    std::array<char, 4096> value{};
    throw_if_failed(tutti_comm_setting(get(), key.c_str(), value.data(), value.size()));
    return value.data();
  }

  // Throws the failure that the communicator has met, if any.
  void check() const { throw_if_failed(tutti_comm_status(get())); }
  std::vector<int32_t> active() const {
    std::vector<int32_t> mask(size());
    throw_if_failed(tutti_comm_active(get(), mask.data()));
    return mask;
  }
  // Of one of this communicator's works, once that is done.
  std::vector<int32_t> active(const Work& work) const {
    std::vector<int32_t> mask(size());
    throw_if_failed(tutti_work_active(work.get(), mask.data()));
    return mask;
  }
  void abort(const std::string& reason) const {
    throw_if_failed(tutti_comm_abort(get(), reason.c_str()));
  }
  // Runs callback(status, text), which must outlive the communicator.
  template <class Callback>
  void on_abort(Callback& callback) const {
    throw_if_failed(tutti_comm_on_abort(get(), detail::forward_to<Callback>, &callback));
  }
  // As the destructor, but throws a failure that no call has reported yet.
  void destroy() { throw_if_failed(tutti_comm_destroy(comm_.release())); }

 private:
  friend Operations;
  static void start(const tutti_options& options, auto function, auto... arguments) {
    throw_if_failed(function(arguments..., &options, nullptr));
  }

  detail::Handle<tutti_comm, tutti_comm_destroy> comm_;
};

// Host memory that ranks on this host read where it lies.
template <class T>
struct MappedAllocator {
  using value_type = T;
  MappedAllocator() = default;
  template <class Other>
  MappedAllocator(const MappedAllocator<Other>&) {}
  T* allocate(size_t count) {
    return static_cast<T*>(detail::result_of<void*>(tutti_mem_alloc, count * sizeof(T)));
  }
  void deallocate(T* memory, size_t) { tutti_mem_free(memory); }
  bool operator==(const MappedAllocator&) const = default;
};
template <class T>
using MappedVector = std::vector<T, MappedAllocator<T>>;

// Keeps a buffer registered while it lives.
class Registration {
 public:
  explicit Registration(std::span<std::byte> bytes, tutti_memory kind = TUTTI_MEMORY_HOST) {
    throw_if_failed(tutti_mem_register(bytes.data(), bytes.size(), kind));
    memory_.reset(bytes.data());
  }

 private:
  detail::Handle<void, tutti_mem_deregister> memory_;
};

inline std::string_view version() { return tutti_version(); }

// The begin and end of part `index`.
inline std::pair<size_t, size_t> partition(size_t count, int parts, int index) {
  std::pair<size_t, size_t> range;
  throw_if_failed(tutti_partition(count, parts, index, &range.first, &range.second));
  return range;
}

// Runs callback(level, text) for each message, until it is replaced or reset.
template <class Callback>
void set_log_callback(Callback& callback) {
  throw_if_failed(tutti_set_log_callback(detail::forward_to<Callback>, &callback));
}
inline void reset_log_callback() { throw_if_failed(tutti_set_log_callback(nullptr, nullptr)); }

}  // namespace v1
}  // namespace tutti
