#include "ir/trace/trace.h"

#include <pybind11/complex.h>
#include <pybind11/stl.h>

#include "backend/saved/trace_io.h"
#include "ir/error.h"
#include "python/binding/module.h"
#include "python/binding/values.h"

namespace cupola::binding {
namespace {

Index to_index(py::handle object) {
  return py::isinstance<py::int_>(object) ? Index(object.cast<int64_t>()) : object.cast<Index>();
}

Shape to_shape(const py::list& list) {
  Shape shape;
  for (const py::handle element : list) shape.push_back(to_index(element));
  return shape;
}

Argument to_argument(py::handle object);

Argument::List to_arguments(py::handle sequence) {
  Argument::List list;
  for (const py::handle element : sequence) list.push_back(to_argument(element));
  return list;
}

Argument to_argument(py::handle object) {
  if (object.is_none()) return {};
  if (py::isinstance<Reference>(object)) return {object.cast<Reference>()};
  if (py::isinstance<py::bool_>(object)) return {object.cast<bool>()};
  if (py::isinstance<py::int_>(object) || py::isinstance<Index>(object)) return {to_index(object)};
  if (py::isinstance<py::float_>(object)) return {object.cast<double>()};
  if (PyComplex_Check(object.ptr())) return {object.cast<std::complex<double>>()};
  if (py::isinstance<py::str>(object)) return {object.cast<std::string>()};
  if (py::isinstance<py::list>(object) || py::isinstance<py::tuple>(object)) return {to_arguments(object)};
  if (py::isinstance<Subgraph>(object)) return {object.cast<Subgraph>()};
  if (std::optional<Argument> argument = torch_argument(object)) return *std::move(argument);
  fail("{} cannot be the argument of an operator", py::repr(object).cast<std::string>());
}

Reference add_value(Trace& trace, ValueKind kind, py::handle dtype, py::handle device) {
  Type& type = trace.values.emplace_back().type;
  type.kind = kind;
  type.dtype = std::get<DType>(to_argument(dtype).value);
  type.place = std::get<Place>(to_argument(device).value);
  return {static_cast<int>(trace.values.size()) - 1};
}

void set_layout(Trace& trace, Reference tensor, const py::list& sizes, const py::list& strides, py::handle offset) {
  TraceValue& value = trace.values.at(tensor.id);
  value.type.sizes = to_shape(sizes);
  value.type.strides = to_shape(strides);
  value.storage_offset = to_index(offset);
}

Index add_symbol(Trace& trace, Reference value, Binding::Source source, int axis, py::handle offset, py::handle scale,
                 int64_t hint, bool nonnegative) {
  const int symbol = static_cast<int>(trace.hints.size());
  trace.hints.push_back(hint);
  trace.values.at(value.id).bindings.push_back({symbol, source, axis, to_index(offset), to_index(scale)});
  return nonnegative ? Index::symbol(symbol) : Index::symbol(symbol, Interval{});
}

void add_call(Trace& trace, std::string op, const py::list& arguments,
              const std::vector<std::optional<Reference>>& results, bool on_host, bool has_effects,
              bool in_quant_region) {
  TraceCall call{{std::move(op), on_host, to_arguments(arguments)}, {}, has_effects, in_quant_region};
  for (const std::optional<Reference>& result : results) call.results.push_back(result ? result->id : -1);
  trace.calls.push_back(std::move(call));
}

void bind_index(py::module_& module) {
  py::class_<Index>(module, "Index", py::module_local())
      .def(py::init<int64_t>())
      .def("__add__", [](const Index& a, const Index& b) { return a + b; })
      .def("__mul__", [](const Index& a, const Index& b) { return a * b; })
      .def("__floordiv__", [](const Index& a, const Index& b) { return a / b; })
      .def("__mod__", [](const Index& a, const Index& b) { return a % b; })
      .def("min", [](const Index& a, const Index& b) { return min(a, b); })
      .def("max", [](const Index& a, const Index& b) { return max(a, b); })
      .def("__repr__", &Index::text);
}

}  // namespace

void bind_trace(py::module_& module) {
  bind_index(module);
  py::class_<Reference>(module, "Reference", py::module_local()).def_readonly("id", &Reference::id);
  py::enum_<ValueKind>(module, "Kind", py::module_local())
      .value("TENSOR", ValueKind::Tensor)
      .value("NUMBER", ValueKind::Number)
      .value("OPAQUE", ValueKind::Opaque);
  py::enum_<Binding::Source>(module, "Source", py::module_local())
      .value("NUMBER", Binding::Source::Number)
      .value("SIZE", Binding::Source::Size)
      .value("STRIDE", Binding::Source::Stride)
      .value("STORAGE_OFFSET", Binding::Source::StorageOffset);
  py::class_<Subgraph>(module, "Subgraph", py::module_local())
      .def(py::init([](const Trace& trace, const py::list& captures) {
        return Subgraph{std::make_shared<Trace>(trace), to_arguments(captures)};
      }));
  py::class_<Trace>(module, "Trace", py::module_local())
      .def(py::init<>())
      .def("add_value", &add_value)
      .def("set_layout", &set_layout)
      .def("add_symbol", &add_symbol, py::arg("value"), py::arg("source"), py::arg("axis"), py::arg("offset"),
           py::arg("scale"), py::arg("hint"), py::arg("nonnegative"))
      .def("add_input", [](Trace& trace, Reference value) { trace.inputs.push_back(value.id); })
      .def("add_constant", [](Trace& trace, Reference value) { trace.constants.push_back(value.id); })
      .def("add_call", &add_call, py::arg("op"), py::arg("arguments"), py::arg("results"), py::arg("on_host"),
           py::arg("has_effects"), py::arg("in_quant_region") = false)
      .def_readwrite("name", &Trace::name)
      .def_readwrite("saved_for_backward", &Trace::saved_for_backward)
      .def_readwrite("seeds_each_call", &Trace::seeds_each_call)
      .def("set_outputs", [](Trace& trace, const py::list& outputs) { trace.outputs = to_arguments(outputs); })
      .def("save", [](const Trace& trace, const Options& options) { return py::bytes(save_program(trace, options)); });
}

}  // namespace cupola::binding
