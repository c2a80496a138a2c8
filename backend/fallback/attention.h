#pragma once

#include <array>
#include <cstdint>

// The operators cupola::attention, cupola::attention_backward and cupola::side_gradient. They stand for attention whose
// passes are all Cupola's. attention.cpp has their schemas, and their definition in ATen's terms, which runs if no
// kernel takes a call.
//
//   score = (filled ? 0 : cap * tanh(scale * gain * product)) + mask + sum of (dropped ? 0 : factor * side product)
//
// A cap of zero means neither cap nor tanh, and a Bool mask hides where it is false. `learned` is a summand of the mask
// that is never read, but gets the mask's gradient. With `as_written`, a score is rounded to the mask's dtype, and a
// row of minus infinities gives NaN. The output's axes lie in `order`, and each row's peak and log total follow it.
//
// `gains` is F32, and gets no gradient. It takes a factor that varies with the key, and the size of one that could
// overflow F16 queries or their gradient, or be infinite before a tanh. What is below 1/64 stays in the queries, whose
// gradient would otherwise underflow, and the factor's with it.
//
// `sides` has four tensors for each of `side_kinds`, which are as node::Attention::Side: the two that hold its lines,
// its F32 factor and its Bool `dropped`. cupola::side_gradient gives the gradient of one of the former.
//
// After the operands' gradients, the backward operator gives an F32 vector for each of `sizes`. Each score adds its
// gradient to that, at its entry of `places`, and times that of `factors` if there is one. A factor of zero adds
// nothing.
namespace cupola::whole_attention {

// Positions among the arguments, after the query, the key and the value.
constexpr int kMask = 3;
constexpr int kFilled = 4;
constexpr int kSeed = 5;  // Two random F32 numbers, if there is dropout.
constexpr int kGains = 6;
constexpr int kScale = 7;
constexpr int kCap = 8;
constexpr int kDropout = 9;
constexpr int kIsCausal = 10;
constexpr int kAsWritten = 11;
constexpr int kSides = 12;
constexpr int kSideKinds = 13;
// The other two operators have these in place of `learned` and `order`.
constexpr int kGradient = 14;
constexpr int kOutput = 15;
constexpr int kPeak = 16;
constexpr int kLogTotal = 17;
constexpr int kLogTotalGradient = 18;  // With the peak held still. It may be None.
// Then the backward operator has these,
constexpr int kPlaces = 19;
constexpr int kFactors = 20;
constexpr int kSizes = 21;
// and the last a position in `sides`.
constexpr int kWanted = 19;

enum SideTensor : uint8_t { kFirstLines, kSecondLines, kSideFactor, kSideDropped, kTensorsInSide };

// Dropout hashes a score's row and key, which each pass can do in its own order, for a tenth of Philox's work.
constexpr std::array<int32_t, 4> kOddFactors = {-0x61c8864f, 0x2c1b3c6d, 0x7feb352d, -0x7b935975};
constexpr int64_t lowest_kept_hash(double dropped_share) {
  return static_cast<int64_t>(dropped_share * 0x1p32) + INT32_MIN;
}

}  // namespace cupola::whole_attention
