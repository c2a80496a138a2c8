#include "include/cupola/torchscript.h"

#include "python/binding/module.h"

namespace cupola::binding {

void bind_torchscript(pybind11::module_& module) { module.def("lower_torchscript", &lower_torchscript); }

}  // namespace cupola::binding
