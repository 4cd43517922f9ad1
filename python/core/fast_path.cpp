#include "python/core/fast_path.hpp"

#include <nanobind/ndarray.h>
#include <numpy/arrayobject.h>

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <numeric>
#include <span>

namespace tutti::python {
namespace {

// The start of DLPack's DLPackExchangeAPI, by which a library describes an array without Python.
struct DLPackExchange {
  uint32_t major_version, minor_version;
  void* older;
  std::array<void (*)(), 3> other_functions;
  int (*describe)(void* array, nb::dlpack::dltensor* description);
};

struct PlainType {
  nb::handle type;
  nb::dict codes;  // from an array's dtype to its tutti_dtype
  // The members below are null for NumPy, whose C interface is quicker still.
  nb::object empty_like;
  nb::object is_grad_enabled;
  const DLPackExchange* exchange;
};

// The list is never destroyed, since static destructors run after Python has been finalized.
auto& plain_types = *new std::deque<PlainType>;

struct Array {
  void* data;
  size_t width;
  bool writable;
  size_t dimensions;
  std::array<int64_t, 8> lengths{};

  [[nodiscard]] std::span<const int64_t> shape() const { return {lengths.data(), dimensions}; }
  [[nodiscard]] size_t count() const {
    return std::accumulate(shape().begin(), shape().end(), size_t{1}, std::multiplies());
  }
};

void register_numpy(nb::dict codes) {
  if (PyArray_ImportNumPyAPI() != 0) throw nb::python_error();
  plain_types.push_back({reinterpret_cast<PyObject*>(&PyArray_Type), std::move(codes)});
}

void register_tensor_type(nb::handle type, nb::dict codes, nb::object empty_like,
                          nb::object is_grad_enabled) {
  const auto capsule = nb::cast<nb::capsule>(type.attr("__dlpack_c_exchange_api__"));
  const auto* exchange = static_cast<const DLPackExchange*>(capsule.data("dlpack_exchange_api"));
  if (exchange->major_version != 1 || exchange->describe == nullptr) return;
  plain_types.push_back({type.inc_ref(), std::move(codes), std::move(empty_like),
                         std::move(is_grad_enabled), exchange});
}

const PlainType* plain_type_of(nb::handle array) {
  const auto found = std::ranges::find_if(
      plain_types, [&](const PlainType& plain) { return plain.type.is(array.type()); });
  return found == plain_types.end() ? nullptr : &*found;
}

PyArrayObject* as_numpy(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

std::optional<Array> by_numpy(PyArrayObject* array) {
  Array result{PyArray_DATA(array), size_t(PyArray_ITEMSIZE(array)),
               PyArray_ISWRITEABLE(array) != 0, size_t(PyArray_NDIM(array))};
  if (!PyArray_IS_C_CONTIGUOUS(array) || result.dimensions > result.lengths.size())
    return std::nullopt;
  std::copy_n(PyArray_DIMS(array), result.dimensions, result.lengths.begin());
  return result;
}

std::optional<Array> by_exchange(const DLPackExchange& exchange, nb::handle tensor) {
  // DLPack cannot say that PyTorch has yet to negate or conjugate a view.
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const nb::handle is_conj = PyUnicode_InternFromString("is_conj");
  const auto is_false = [&](nb::handle method) {
    return nb::steal(PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr())).ptr() == Py_False;
  };
  nb::dlpack::dltensor view;
  if (!is_false(is_neg) || exchange.describe(tensor.ptr(), &view) != 0) return std::nullopt;
  Array result{static_cast<char*>(view.data) + view.byte_offset, view.dtype.bits / 8U, true,
               size_t(view.ndim)};
  if (view.device.device_type != nb::device::cpu::value) return std::nullopt;
  if (result.dimensions > result.lengths.size() || view.dtype.lanes != 1) return std::nullopt;
  int64_t stride = 1;
  for (size_t axis = result.dimensions; axis-- > 0; stride *= view.shape[axis]) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride) return std::nullopt;
    result.lengths[axis] = view.shape[axis];
  }
  const bool complex = view.dtype.code == uint8_t(nb::dlpack::dtype_code::Complex);
  if (result.width == 0 || (complex && !is_false(is_conj))) return std::nullopt;
  return result;
}

std::optional<Array> describe(const PlainType& plain, nb::handle array) {
  const std::optional result =
      plain.exchange != nullptr ? by_exchange(*plain.exchange, array) : by_numpy(as_numpy(array));
  if (!result) PyErr_Clear();
  return result;
}

nb::object empty_like(const PlainType& plain, nb::handle array) {
  if (plain.exchange != nullptr) return plain.empty_like(array);
  PyObject* made = PyArray_NewLikeArray(as_numpy(array), NPY_CORDER, nullptr, 0);
  if (made == nullptr) throw nb::python_error();
  return nb::steal(made);
}

nb::object dtype_of(nb::handle array) {
  static const nb::handle dtype = PyUnicode_InternFromString("dtype");
  return nb::getattr(array, dtype);
}

bool is_tracked(const PlainType& plain, nb::handle array) {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  return plain.exchange != nullptr && nb::getattr(array, requires_grad).ptr() == Py_True &&
         plain.is_grad_enabled().ptr() == Py_True;
}

// The label must equal the one that options_for in _calls.py makes.
std::string label_of(std::span<const int64_t> shape) {
  if (shape.size() < 2) return {};
  std::string label = "shape (";
  for (const int64_t length : shape) label.append(std::to_string(length)).append(", ");
  return label.replace(label.size() - 2, 2, ")");
}

nb::object fast_span(nb::handle array) {
  const PlainType* plain = plain_type_of(array);
  const std::optional view = plain != nullptr ? describe(*plain, array) : std::nullopt;
  if (!view) return nb::none();
  return nb::make_tuple(reinterpret_cast<uintptr_t>(view->data), view->count() * view->width,
                        array);
}

// A blocking allreduce, which returns `out`, or a new array if `out` is None. Group.allreduce sets
// `shaped`: the shape goes in the label, and a tensor that autograd tracks takes the general path.
// The PyTorch backend clears it: a large tensor then takes the general path, to exchange layouts.
nb::object fast_allreduce(Communicator& self, nb::handle x, nb::object out, int op, bool shaped) {
  const PlainType* plain = plain_type_of(x);
  if (plain == nullptr || (shaped && is_tracked(*plain, x))) return nb::none();
  const nb::object dtype = dtype_of(x);
  const nb::object code = plain->codes.get(dtype, nb::none());
  const std::optional source = code.is_none() ? std::nullopt : describe(*plain, x);
  if (!source || (!shaped && source->count() >= min_layout_elements)) return nb::none();

  if (out.is_none()) {
    out = empty_like(*plain, x);
  } else if (!out.is(x) && !(out.type().is(x.type()) && dtype_of(out).is(dtype))) {
    return nb::none();
  }
  const std::optional target = out.is(x) ? source : describe(*plain, out);
  if (!target || !target->writable || !std::ranges::equal(source->shape(), target->shape())) {
    return nb::none();
  }

  const std::string label = shaped ? label_of(source->shape()) : "";
  const tutti_options options{.struct_size = sizeof options,
                              .label = label.empty() ? nullptr : label.c_str()};
  const auto type = static_cast<tutti_dtype>(nb::cast<int>(code));
  check(self.ordered_call([&](tutti_comm* comm) {
    return tutti_allreduce(comm, source->data, target->data, source->count(), type,
                           static_cast<tutti_op>(op), &options, nullptr);
  }));
  return out;
}

}  // namespace

void bind_fast_path(nb::module_& module, nb::class_<Communicator>& communicator) {
  module.def("register_numpy", register_numpy);
  module.def("register_tensor_type", register_tensor_type);
  module.def("fast_span", fast_span);
  communicator.def("fast_allreduce", fast_allreduce, nb::arg().none(), nb::arg().none(), nb::arg(),
                   nb::arg());
}

}  // namespace tutti::python
