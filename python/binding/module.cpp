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

lowering::AttentionHeads heads_of(py::handle device, py::handle dtype, int64_t width, int64_t value_width) {
  return {std::get<Place>(torch_argument(device).value().value), std::get<DType>(torch_argument(dtype).value().value),
          width, value_width};
}

bool takes_whole_attention(const Options& options, py::handle device, py::handle dtype, int64_t width,
                           int64_t value_width, bool has_mask, bool is_otherwise_unfused, int64_t scores) {
  const lowering::AttentionHeads heads = heads_of(device, dtype, width, value_width);
  return lowering::takes_whole_attention(lowering_options(heads.place.is_cpu(), options), heads,
                                         {has_mask, is_otherwise_unfused, scores});
}

bool takes_side_products(const Options& options, py::handle device, py::handle dtype, int64_t width,
                         int64_t value_width, const std::vector<int64_t>& side_widths) {
  const lowering::AttentionHeads heads = heads_of(device, dtype, width, value_width);
  return lowering::takes_side_products(lowering_options(heads.place.is_cpu(), options), heads, side_widths);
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
  module.def("takes_side_products", &takes_side_products);
  module.def("stats", &stats);
}
