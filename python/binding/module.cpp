#include "python/binding/module.h"

#include <pybind11/stl.h>

#include "backend/compile.h"
#include "backend/explain.h"
#include "backend/lower.h"
#include "backend/trace_io.h"
#include "include/cupola/stats.h"
#include "python/binding/values.h"

namespace cupola::binding {
namespace {

Options make_options(const std::vector<std::pair<std::string, OptionValue>>& items, bool resolve) {
  Options options;
  for (const auto& [name, value] : items) options.set(name, value);
  return resolve ? resolved(options) : options;
}

Explanation explain_saved(const std::string& bytes, const std::string& target) {
  const py::gil_scoped_release release;
  const SavedProgram saved = load_program(bytes);
  return explain(saved.trace, saved.options, target);
}

void bind_explanation(py::module_& module) {
  py::class_<KernelReport>(module, "KernelReport", py::module_local())
      .def_readonly("name", &KernelReport::name)
      .def_readonly("kind", &KernelReport::kind)
      .def_readonly("source", &KernelReport::source)
      .def_readonly("operators", &KernelReport::operators)
      .def_readonly("bytes", &KernelReport::bytes);
  py::class_<Refusal>(module, "Refusal", py::module_local())
      .def_readonly("first", &Refusal::first)
      .def_readonly("second", &Refusal::second)
      .def_readonly("reason", &Refusal::reason);
  py::class_<Explanation>(module, "Explanation", py::module_local())
      .def_readonly("kernels", &Explanation::kernels)
      .def_readonly("library_calls", &Explanation::library_calls)
      .def_readonly("refusals", &Explanation::refusals);
  module.def("explain", &explain_saved);
}

}  // namespace
}  // namespace cupola::binding

PYBIND11_MODULE(_C, module) {
  using namespace cupola;
  using namespace cupola::binding;

  py::class_<Options>(module, "Options", py::module_local())
      .def(py::init(&make_options), py::arg("items"), py::arg("resolve") = true)
      .def("items", &Options::items);
  bind_trace(module);
  bind_program(module);
  bind_model(module);
#if CUPOLA_TORCHSCRIPT
  bind_torchscript(module);
#endif
  bind_tuning(module);
  bind_explanation(module);
  module.def("lowered_operators", &lowered_operators);
  module.def("stats", &stats);
}
