#pragma once

#include <torch/csrc/jit/api/module.h>

#include "cupola/options.h"

// It is there if find_package(Cupola) sets Cupola_TorchScript_FOUND.
namespace cupola {

// Gives a module that runs the public methods of a scripted or traced one through Cupola, on its own copy of the
// weights. It saves as any module does, and loads in any program that links Cupola.
// Throws std::invalid_argument if the module, or a part of it, is in training mode.
torch::jit::Module lower_torchscript(const torch::jit::Module& module, const Options& options = {});

}  // namespace cupola
