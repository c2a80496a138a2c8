#pragma once

#include <string>

#include "scheduler/schedule.h"

namespace cupola {

struct Cubin {
  std::string binary;
  std::string log;  // Holds ptxas's count of registers and spilled bytes for each function.
};

// Whether NVRTC can be loaded. It needs no GPU.
bool has_nvrtc();
// Such as "13.0". Throws Error, which says where to get NVRTC, if there is none.
std::string nvrtc_release();
// NVRTC's version and the flags for that target.
std::string nvrtc_fingerprint(const Target& target);
// Throws with the log if the text does not compile.
Cubin compile_cuda(const std::string& text, const Target& target);

}  // namespace cupola
