#include "python/binding/module.h"

#include <pybind11/stl.h>

#include "backend/compile.h"
#include "backend/lowering/attention/choice.h"
#include "backend/lowering/lower.h"
#include "backend/passes/heads/chunk_size.h"
#include "backend/passes/strips/strip_size.h"
#include "include/cupola/stats.h"
#include "python/binding/values.h"

namespace cupola::binding {
namespace {

Options make_options(const std::vector<std::pair<std::string, OptionValue>>& items, bool resolve) {
  Options options;
  for (const auto& [name, value] : items) options.set(name, value);
  return resolve ? resolved(options) : options;
}

bool takes_whole_attention(const Options& options, py::handle device, py::handle dtype, int64_t width,
                           int64_t value_width, bool has_mask, bool is_otherwise_unfused, int64_t scores) {
  const auto place = std::get<Place>(torch_argument(device).value().value);
  return lowering::takes_whole_attention(
      lowering_options(place.is_cpu(), options),
      {place, std::get<DType>(torch_argument(dtype).value().value), width, value_width},
      {has_mask, is_otherwise_unfused, scores});
}

}  // namespace
}  // namespace cupola::binding

PYBIND11_MODULE(_C, module) {
  using namespace cupola;
  using namespace cupola::binding;

  py::class_<Options>(module, "Options", py::module_local())
      .def(py::init(&make_options), py::arg("items"), py::arg("resolve") = true)
      .def("items", &Options::items);
  bind_process(module);
  bind_trace(module);
  bind_program(module);
  bind_calls(module);
  bind_model(module);
  bind_freezing(module);
#if CUPOLA_TORCHSCRIPT
  bind_torchscript(module);
#endif
  bind_tuning(module);
  bind_inspection(module);
  bind_hooks(module);
  module.def("lowered_operators", &lowered_operators);
  module.def("most_tokens_in_chunk", &most_tokens_in_chunk);
  module.attr("WIDEST_LINEAR_HEAD") = kWidestLinearHead;
  module.def("count_of_strips", &count_of_strips);
  module.def("takes_whole_attention", &takes_whole_attention);
  module.def("stats", &stats);
}
