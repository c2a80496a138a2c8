#pragma once

#include <string_view>

// The host functions that Cupola itself provides.
namespace cupola::builtins {

// (subgraph, [operands])
constexpr std::string_view kInvoke = "cupola::invoke";
// (predicate, if_true, if_false, [operands])
constexpr std::string_view kCond = "cupola::cond";
// (condition, body, [carried], [others]). Both subgraphs take the two lists, and the body gives the next `carried`.
constexpr std::string_view kWhileLoop = "cupola::while_loop";
// The same, but it stacks what each step gives along a new first axis, or `carried` alone if there is no step.
constexpr std::string_view kStackedWhileLoop = "cupola::stacked_while_loop";
// (body, [carried], [sequences], [others]). The body takes `carried`, a slice of each sequence along its first axis,
// and `others`. It gives the next `carried`, and then values that are stacked along a new first axis.
constexpr std::string_view kScan = "cupola::scan";
// (formula, operands...): arithmetic on numbers, as docs/format.md describes it.
constexpr std::string_view kFormula = "cupola::formula";

// Not a builtin, but how the name starts of a front end's own function that kernels may stand in for. It takes
// (query, key, value, modify, [operands], [block lists], [block size], scale, what else that function needs), and gives
// the output, the log-sum-exp and the peak. `modify` takes all the scaled scores and the operands, and gives the new
// scores and the mask.
constexpr std::string_view kFlexAttention = "flex_attention#";
// The same, with (output, log-sum-exp, the gradient of each or None, [owners]) after the scale. It gives the gradients
// of the first three, and of what the score function captures. `modify` takes the scores' gradients as its second
// input. It also gives those of the scaled scores, and for each owner an amount and its place in the result of that
// number.
constexpr std::string_view kFlexAttentionBackward = "flex_attention_backward#";

// Nor are these, which are operators: see backend/fallback/attention.h.
constexpr std::string_view kAttention = "cupola::attention";
constexpr std::string_view kAttentionBackward = "cupola::attention_backward";
constexpr std::string_view kSideGradient = "cupola::side_gradient";
// So is this: (x, axis, first, length, key axis or None). It gives that range of the axis, whose start is an I64 tensor
// with no axes, and is clamped to fit. The work behind x that varies along both axes is done for that range alone.
constexpr std::string_view kStrip = "cupola::strip";
// And these. (device): the seed of the trace's random calls there, as an I64 tensor of size 1.
constexpr std::string_view kSeed = "cupola::seed";
// (seed, draw, sizes). It gives node::Random's numbers, from an I64 tensor with no axes.
constexpr std::string_view kUniform = "cupola::uniform";

constexpr bool has(std::string_view op) {
  return op == kInvoke || op == kCond || op == kWhileLoop || op == kStackedWhileLoop || op == kScan || op == kFormula;
}

}  // namespace cupola::builtins
