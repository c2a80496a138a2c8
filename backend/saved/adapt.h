#pragma once

#include "backend/saved/description.h"

// A saved trace was made by another torch, perhaps for another device. These fit it, and its subgraphs, to this one.
namespace cupola::saved {

// Adds the arguments that operators have gained since, and names the device where it was left to the default.
// Throws Error for an operator that is not registered, or an in-place one of ATen's, which saving never writes.
void fit_to_schemas(Routine& routine);

// Runs library calls such as attention and convolution once, on stand-in data, to see their results' layouts here.
// Where one differs, a copy to the saved layout follows the call, and fuses into the kernels that read it.
void derive_layouts(Routine& routine);

}  // namespace cupola::saved
