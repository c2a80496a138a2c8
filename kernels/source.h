#pragma once

#include <string>
#include <vector>

#include "scheduler/schedule.h"

namespace cupola {

// Every argument is one 64-bit word.
struct Parameter {
  enum class Kind : uint8_t {
    Pointer,    // To the first element of `buffer`.
    Value,      // The bits of element `index` of the by-value `buffer`, in the low bytes.
    Size,       // `index`.
    Divisor,    // divisor_word(index).
    Workspace,  // To KernelSource::workspace_bytes of scratch memory, aligned, which lasts through all the phases.
  };

  Kind kind = Kind::Pointer;
  int buffer = -1;
  Index index;

  bool operator==(const Parameter&) const = default;
};

// A multiplier and a shift that divide any number below 2^31 by `divisor`.
uint64_t divisor_word(int64_t divisor);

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
};

struct KernelSource {
  // The text is `hardware` followed by `body`. On CUDA `hardware` holds all that touches the GPU, so tests can put
  // something else in its place. Kernels that differ only in their buffers and symbols have the same text.
  std::string hardware;
  std::string body;
  std::vector<Parameter> parameters;
  std::vector<Phase> phases;
  Index workspace_bytes;
  bool takes_table = false;  // CUDA: its one kernel parameter is an array of all the words.

  std::string text() const { return hardware + body; }
};

KernelSource print_kernel(const Kernel& kernel, const Schedule& schedule, const Target& target);

// What the compiler must be told for the text to keep its meaning, apart from the architecture.
std::vector<std::string> compiler_flags(const Target& target);

}  // namespace cupola
