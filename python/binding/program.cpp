#include "runtime/program.h"

#include <ATen/core/Tensor.h>

#include "backend/compile.h"
#include "backend/trace_io.h"
#include "python/binding/module.h"
#include "python/binding/values.h"

namespace cupola::binding {
namespace {

HostFunction to_host_function(py::handle callable) {
  // An IValue takes the GIL to let go of its Python object, so any thread may copy or destroy the function.
  return [function = to_ivalue(callable)](std::vector<c10::IValue> arguments) {
    const py::gil_scoped_acquire acquire;
    return to_ivalues(py::handle(function.toPyObject())(to_list(std::move(arguments))));
  };
}

std::shared_ptr<Program> load(const std::string& bytes, const py::list& constants, const py::dict& callables) {
  std::vector<c10::IValue> values = to_ivalues(constants);
  HostFunctions functions;
  for (const auto& [name, callable] : callables) functions[name.cast<std::string>()] = to_host_function(callable);

  std::shared_ptr<Program> program;
  without_gil([&] {
    const SavedProgram saved = load_program(bytes);
    program = compile(saved.trace, std::move(values), functions, saved.options);
  });
  return program;
}

// Empties `inputs`: in a backward pass it holds the last reference to each saved tensor.
py::list run(const Program& program, const py::list& inputs) {
  std::vector<c10::IValue> values;
  values.reserve(inputs.size());
  // Dropping C++'s last reference to a tensor that Python knows takes the GIL. Where the caller keeps the tensor
  // anyway, that can wait until we hold the GIL again.
  std::vector<c10::IValue> kept;
  kept.reserve(inputs.size());
  for (const py::handle object : inputs) {
    const bool caller_holds_it = object.ref_count() > 1;
    const c10::IValue& value = values.emplace_back(to_ivalue(object));
    if (caller_holds_it && value.isTensor() && value.toTensor().use_count() == 2) kept.push_back(value);
  }
  if (PyList_SetSlice(inputs.ptr(), 0, PY_SSIZE_T_MAX, nullptr) != 0) throw py::error_already_set();

  with_torch_errors([&] {
    const py::gil_scoped_release release;
    values = program.run(std::move(values));
  });
  return to_list(std::move(values));
}

}  // namespace

void bind_program(py::module_& module) {
  py::class_<Program, std::shared_ptr<Program>>(module, "Program", py::module_local())
      .def(py::init(&load))
      .def("run", &run);
}

}  // namespace cupola::binding
