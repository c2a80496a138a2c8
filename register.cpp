// Makes "cupola" a LibTorch backend in any process that loads this library.
#include <torch/csrc/jit/backends/backend.h>
#include <torch/csrc/jit/backends/backend_preprocess.h>

#include "backend/torchscript/backend.h"

namespace cupola::torchscript {
namespace {

// NOLINTBEGIN(bugprone-throwing-static-initialization): LibTorch has no other moment at which to ask.
const torch::jit::backend<Backend> backend(kBackendName);
const torch::jit::backend_preprocess_register preprocessing(kBackendName, preprocess);
// NOLINTEND(bugprone-throwing-static-initialization)

}  // namespace
}  // namespace cupola::torchscript
