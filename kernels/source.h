#pragma once

#include <array>
#include <string>
#include <vector>

#include "ir/kernel/kernel.h"
#include "scheduler/target.h"

namespace cupola {

struct Schedule;

// CUDA, from sm_90 on: how a launch may overlap its neighbours on the stream. kernels/cuda/helpers/hardware.cuh has
// the same numbers.
enum Overlap : uint8_t {
  kRelease = 1,       // The next launch is ours, and may be set up while this one runs.
  kAfterOurs = 2,     // All that can still be running is this call's own work.
  kWeightsReady = 4,  // None of that writes to a matmul's weights.
};

// Every argument is one 64-bit word.
struct Parameter {
  enum class Kind : uint8_t {
    Pointer,    // To the first element of `buffer`.
    Value,      // The bits of element `index` of the by-value `buffer`, in the low bytes.
    Size,       // `index`.
    Divisor,    // divisor_word(index).
    Workspace,  // To KernelSource::workspace_bytes of scratch memory, aligned, which lasts through all the phases.
    Overlap,    // The Overlap bits of the launch.
  };

  Kind kind = Kind::Pointer;
  int buffer = -1;
  Index index;

  bool operator==(const Parameter&) const = default;
};

// A multiplier and a shift that divide any number below 2^31 by `divisor`.
uint64_t divisor_word(int64_t divisor);

// CUDA: up to five axes of a buffer, of which the first is contiguous. A load takes a `box` of the first three into
// shared memory, in rows of 128 bytes whose 16-byte pieces are swizzled. What lies outside the extents is zero.
template <class Number>
struct TensorMapOf {
  int buffer = 0;
  int element_bytes = 2;
  Number offset = 0;  // This and the strides count elements.
  std::vector<Number> extents;
  std::vector<Number> strides;  // Of all axes but the first.
  std::array<int, 3> box = {};

  bool operator==(const TensorMapOf&) const = default;
};
using TensorMapSource = TensorMapOf<Index>;

// One launch of an extern "C" function. All phases of a kernel take the same arguments.
//   CUDA: a grid of `blocks` by `threads`, with one parameter for each word unless `takes_table`.
//         The cluster size is in the text.
//   CPU:  int function(const uint64_t* words, int64_t begin, int64_t end) runs blocks [begin, end) and returns a Fault.
//         Threads may share out the blocks in any way, but at least `grain` at a time are worth a thread.
struct Phase {
  std::string function;
  Index blocks;  // Nothing is launched if it is 0.
  int threads = 1;
  int cluster = 1;
  Index grain = 1;
  int shared_bytes = 0;  // CUDA: what it needs beside the arrays that it declares.
};

struct KernelSource {
  // The text is `hardware` followed by `body`. On CUDA `hardware` holds all that touches the GPU, so tests can put
  // something else in its place. Kernels that differ only in their buffers and symbols have the same text.
  std::string hardware;
  std::string body;
  std::vector<Parameter> parameters;
  std::vector<TensorMapSource> tensor_maps;  // CUDA: further parameters, after the words.
  std::vector<Phase> phases;
  Index workspace_bytes;
  bool takes_table = false;  // CUDA: its one kernel parameter is an array of all the words.

  std::string text() const { return hardware + body; }
};

KernelSource print_kernel(const Kernel& kernel, const Schedule& schedule, const Target& target);

// What the compiler must be told for the text to keep its meaning, apart from the architecture.
std::vector<std::string> compiler_flags(const Target& target);

}  // namespace cupola
