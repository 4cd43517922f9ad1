// tutti._core: the C ABI, made safe for the package's Python code. tutti/_core.pyi has its types.
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "python/core/callback_queue.hpp"
#include "python/core/fast_path.hpp"
#include "python/core/fused.hpp"
#include "python/core/operations.hpp"
#include "python/core/store.hpp"

namespace tutti::python {
namespace {

nb::object init(const Settings& settings, const nb::object& store) {
  const Config config = make_config(settings);
  PythonStore python_store(store);
  const tutti_store callbacks = python_store.callbacks();
  if (!store.is_none()) check(tutti_config_set_store(config.get(), &callbacks));
  tutti_comm* comm = nullptr;
  const tutti_status status =
      call_without_gil([&] { return tutti_comm_init(config.get(), &comm); });
  if (status != TUTTI_OK && PyErr_Occurred() == nullptr) python_store.raise_if_failed();
  check(status);
  return Communicator::adopt(comm);
}

nb::list init_all(const Settings& settings, uint16_t size) {
  const Config config = make_config(settings);
  std::vector<tutti_comm*> comms(size);
  check(call_without_gil([&] { return tutti_comm_init_all(config.get(), size, comms.data()); }));
  nb::list result;
  for (tutti_comm* comm : comms) result.append(Communicator::adopt(comm));
  return result;
}

std::string create_ticket(const Settings& settings) {
  const Config config = make_config(settings);
  std::array<char, TUTTI_TICKET_SIZE> ticket{};
  check(call_without_gil(
      [&] { return tutti_ticket_create(config.get(), ticket.data(), ticket.size()); }));
  return ticket.data();
}

nb::object split(Communicator& parent, int color, int key, const Settings& settings) {
  const Config config = make_config(settings);
  tutti_comm* child = nullptr;
  check(parent.multi_phase_call(
      [&](tutti_comm* comm) { return tutti_comm_split(comm, color, key, config.get(), &child); }));
  return Communicator::adopt(child);
}

nb::object shrink(Communicator& parent, const Settings& settings) {
  const Config config = make_config(settings);
  tutti_comm* child = nullptr;
  check(parent.multi_phase_call(
      [&](tutti_comm* comm) { return tutti_comm_shrink(comm, config.get(), &child); }));
  parent.mark_failure_seen();
  return Communicator::adopt(child);
}

// For a library on the C ABI: calls its collective `tutti_status function(tutti_comm*)`.
void call_native(Communicator& self, uintptr_t function) {
  check(self.multi_phase_call(reinterpret_cast<tutti_status (*)(tutti_comm*)>(function)));
}

std::vector<int32_t> active(Communicator& self) {
  std::vector<int32_t> mask(self.size);
  check(self.call_library([&](tutti_comm* comm) { return tutti_comm_active(comm, mask.data()); }));
  return mask;
}

std::vector<int32_t> admit(Communicator& self) {
  std::vector<int32_t> mask(self.size);
  check(self.ordered_call([&](tutti_comm* comm) { return tutti_comm_admit(comm, mask.data()); }));
  return mask;
}

void set_pending_phases(Communicator& self, const nb::object& phases) {
  self.set_pending_phases(phases.is_none() ? std::function<void()>() : [phases] { phases(); });
}

template <class Action>
void on_success(Work& self, const Action& action) {
  self.posted().on_end([action](bool succeeded) {
    if (succeeded) action();
  });
}

std::string ticket_of(Communicator& self) {
  std::array<char, TUTTI_TICKET_SIZE> ticket{};
  check(self.call_library(
      [&](tutti_comm* comm) { return tutti_comm_ticket(comm, ticket.data(), ticket.size()); }));
  return ticket.data();
}

bool survives(Communicator& self) {
  std::array<char, 2> flag{};
  check(self.call_library([&](tutti_comm* comm) {
    return tutti_comm_setting(comm, "survive", flag.data(), flag.size());
  }));
  return flag[0] == '1';
}

// Whether the flag `key` would be on in an init with these settings.
bool is_flag_on(const Settings& settings, const std::string& key) {
  std::array<char, 2> flag{};
  check(tutti_config_setting(make_config(settings).get(), key.c_str(), flag.data(), flag.size()));
  return flag[0] == '1';
}

void abort(Communicator& self, const std::string& reason) {
  check(
      self.call_library([&](tutti_comm* comm) { return tutti_comm_abort(comm, reason.c_str()); }));
  self.mark_failure_seen();
}

void notify(Communicator& self, uintptr_t token) {
  check(self.call_library([&](tutti_comm* comm) {
    return tutti_comm_on_abort(comm, enqueue_completion, as_context(token));
  }));
}

std::pair<size_t, size_t> partition(size_t count, int parts, int index) {
  std::pair<size_t, size_t> range;
  check(tutti_partition(count, parts, index, &range.first, &range.second));
  return range;
}

nb::ndarray<nb::numpy, uint8_t> allocate(size_t bytes) {
  void* memory = nullptr;
  check(call_without_gil([&] { return tutti_mem_alloc(bytes, &memory); }));
  const nb::capsule owner(memory, [](void* freed) noexcept { tutti_mem_free(freed); });
  return {memory, {bytes}, owner};
}

// The span of a NumPy array, or None if it is not contiguous. Asking for no format is quicker, and
// admits the types that have none, such as bfloat16.
nb::object locate(nb::handle array, bool writable) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  const bool contiguous = PyBuffer_IsContiguous(&view, 'C') != 0;
  const Py_buffer seen = view;
  PyBuffer_Release(&view);
  if (writable && seen.readonly != 0) fail(TUTTI_INVALID_ARGUMENT, "the output is read-only");
  if (!contiguous) return nb::none();
  return nb::make_tuple(reinterpret_cast<uintptr_t>(seen.buf), seen.len, array);
}

// The span, the type and the shape of the array in a DLPack capsule, on any device.
nb::tuple open_capsule(nb::handle capsule, bool writable) {
  using Readable = nb::ndarray<nb::ro>;
  nb::ndarray<> output;
  if (writable && !nb::try_cast(capsule, output, false)) {
    fail(TUTTI_INVALID_ARGUMENT, "the output is read-only");
  }
  const Readable array = writable ? Readable(output) : nb::cast<Readable>(capsule, false);
  const std::vector<int64_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0 && array.size() > 0; stride *= shape[axis]) {
    if (shape[axis] == 1 || array.stride(axis) == stride) continue;
    fail(TUTTI_INVALID_ARGUMENT, "an array on a GPU must be C-contiguous, unless it is PyTorch's");
  }
  const nb::capsule owner(new Readable(array),
                          [](void* held) noexcept { delete static_cast<Readable*>(held); });
  return nb::make_tuple(
      nb::make_tuple(reinterpret_cast<uintptr_t>(array.data()), array.nbytes(), owner),
      std::pair(array.dtype().code, array.dtype().bits), shape);
}

// The same memory, with elements of another type and the same width. NumPy can then hold an array
// of any library as unsigned integers, though it knows no bfloat16 or float8.
template <class... Traits>
nb::ndarray<nb::array_api, Traits...> reinterpret(const nb::ndarray<Traits...>& array,
                                                  uint8_t code) {
  const nb::capsule owner(new nb::ndarray<Traits...>(array), [](void* held) noexcept {
    delete static_cast<nb::ndarray<Traits...>*>(held);
  });
  const std::vector<size_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  return {array.data(),        shape.size(),
          shape.data(),        owner,
          array.stride_ptr(),  {code, array.dtype().bits, array.dtype().lanes},
          array.device_type(), array.device_id()};
}

}  // namespace
}  // namespace tutti::python

NB_MODULE(_core, module) {
  using namespace tutti::python;
  using namespace nb::literals;
  // What a daemon thread or running work holds at exit stays, by design.
  nb::set_leak_warnings(false);

  module.def("version", tutti_version);
  module.def("check_settings", [](const Settings& settings) { make_config(settings); });
  module.def("is_flag_on", is_flag_on);
  module.def("init", init, "settings"_a, "store"_a = nb::none());
  module.def("init_all", init_all);
  module.def("create_ticket", create_ticket);
  module.def("partition", partition);
  module.def("allocate", allocate);
  module.def("locate", locate);
  module.def("dlpack_type", [](const nb::ndarray<nb::ro>& array) {
    return std::pair(array.dtype().code, array.dtype().bits);
  });
  module.def("open_capsule", open_capsule);
  module.def("reinterpret", reinterpret<>);
  module.def("reinterpret", reinterpret<nb::ro>);
  module.def("next_completion", next_completion);
  module.def("enqueue_completion",
             [](uintptr_t token) { enqueue_completion(as_context(token), TUTTI_OK, ""); });
  module.def("close_all_at_exit", Communicator::close_all_at_exit);
  module.attr("GRACE_SECONDS") = grace_seconds;

  using Lengths = std::vector<int64_t>;
  nb::class_<StridedCopy>(module, "StridedCopy")
      .def(nb::init<uintptr_t, uintptr_t, size_t, Lengths, Lengths, std::vector<size_t>, bool>());
  module.attr("MIN_LAYOUT_ELEMENTS") = min_layout_elements;
  module.attr("MAX_AXES") = max_axes;
  nb::class_<Relayout>(module, "Relayout")
      .def(nb::init<uintptr_t, size_t, size_t, Layout, uintptr_t, bool>())
      .def("__call__", &Relayout::operator(), nb::call_guard<WithoutGil>());

  nb::class_<Work>(module, "Work")
      .def("wait", &Work::wait, "seconds"_a = nb::none())
      .def("ends_within", &Work::ends_within)
      .def("has_failed", [](Work& self) { return self.posted().has_failed(); })
      .def("error", &Work::error)
      .def("set_seen", &Work::set_seen)
      .def("leave_on_stream", &Work::leave_on_stream)
      .def("on_success", on_success<StridedCopy>)
      .def("on_success", on_success<Relayout>)
      .def("notify", &Work::notify)
      .def("active", &Work::active);

  nb::class_<Communicator> communicator(module, "Communicator");
  communicator.def_ro("rank", &Communicator::rank)
      .def_ro("size", &Communicator::size)
      .def_prop_ro("closed", &Communicator::closed)
      .def("split", split)
      .def("shrink", shrink)
      .def("call_native", call_native)
      .def("active", active)
      .def("admit", admit)
      .def("ticket", ticket_of)
      .def("survives", survives)
      .def("check", [](Communicator& self) { check(self.call_library(tutti_comm_status)); })
      .def("check_streams", &Communicator::check_streams)
      .def("abort", tutti::python::abort)
      .def("notify", notify)
      .def("close", &Communicator::close)
      .def("close_in_background", &Communicator::close_in_background)
      .def("force_close", &Communicator::force_close)
      .def("has_failed", &Communicator::has_failed)
      .def("set_pending_phases", set_pending_phases, nb::arg().none());
  bind_operations(module, communicator);
  bind_fast_path(module, communicator);
  bind_fused(module, communicator);
}
