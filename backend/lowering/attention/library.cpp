// scaled_dot_product_attention, under each name that it has once torch has picked a kernel.
#include <array>
#include <numbers>

#include "backend/lowering/assumptions.h"
#include "backend/lowering/attention/dot_product.h"
#include "backend/lowering/attention/square_work.h"
#include "backend/lowering/formulas.h"

namespace cupola::lowering {
namespace {

// Positions among the arguments.
struct Schema {
  std::string_view name;
  int mask;  // -1 if it takes none.
  int dropout;
  int is_causal;
  int scale;
};

constexpr std::array<Schema, 5> kSchemas = {{
    {"aten::scaled_dot_product_attention", 3, 4, 5, 6},
    {"aten::_scaled_dot_product_efficient_attention", 3, 5, 6, 7},
    {"aten::_scaled_dot_product_flash_attention_for_cpu", 5, 3, 4, 6},
    {"aten::_scaled_dot_product_flash_attention", -1, 3, 4, 6},
    {"aten::_scaled_dot_product_cudnn_attention", 3, 5, 6, 8},
}};
constexpr std::string_view kFlash = kSchemas[3].name;

constexpr double kLowestLogSumExp = -0x1p21;

// As the library's backward pass reads it. One kernel has a further axis, and another pads the queries with infinity.
Value saved_log_sum_exp(const Site& s, Value in_base_2, const Type& type) {
  decline_if(type.dtype != DType::F32 || type.rank() < 3 || (type.rank() > 3 && !(type.sizes[3] == 1)));
  s.require_same({type.sizes[0], type.sizes[1]}, {in_base_2.size(0), in_base_2.size(1)});
  const std::vector<Index> at = axis_variables(type.sizes);
  const Index last = in_base_2.size(2) - 1;
  const Value padded = s.builder().reindex(in_base_2, type.sizes, {at[0], at[1], min(at[2], last)});
  // A row with no visible key gets no weights. Rounding so large a number could make them overflow.
  const Value natural = zero_unless(~(padded < kLowestLogSumExp), padded * std::numbers::ln2);
  return where(s.iota(type.sizes, last - at[2]) >= 0, natural, natural.like(kInfinity));
}

std::vector<Value> results_of(const Site& s, const Attended& attended) {
  std::vector<Value> results = {attended.output};
  for (const int id : std::span(s.results()).subspan(1)) {
    Value& result = results.emplace_back();
    if (id < 0 || !s.values().is_read(id)) continue;
    const Type& type = s.values().traced(id).type;
    // The rest is the state of a dropout, which the backward pass takes without reading it.
    const bool is_state = results.size() > 2 && !is_float(type.dtype) && type.kind == ValueKind::Tensor;
    decline_if(results.size() > 2 && (!is_state || !(type.place.is_cpu() || type.place == s.place())));
    result = is_state ? s.builder().uninitialized(type) : saved_log_sum_exp(s, attended.log_sum_exp, type);
  }
  return results;
}

// Reading a key costs as much as several queries do.
bool is_small(const Site& s, const Shape& sizes) {
  constexpr int kQueriesInRead = 4;
  return is_at_most(s, sizes[0] * sizes[1] * (sizes[2] + kQueriesInRead) * sizes[3], kMostScoresOfSmallCall);
}

}  // namespace

bool is_library_attention(const std::string& op) { return std::ranges::count(kSchemas, op, &Schema::name) > 0; }

int position_of_library_mask(const std::string& op) { return std::ranges::find(kSchemas, op, &Schema::name)->mask; }

std::vector<Value> lower_library_attention(const std::string& op, const Site& s) {
  const Schema& schema = *std::ranges::find(kSchemas, op, &Schema::name);
  decline_if(s.count() <= schema.scale);
  decline_if(s.known(schema.dropout) != 0,
             "The library's backward pass would draw another dropout than Cupola's kernel.");
  const AttentionBuilder attention(s);
  DotProduct call = dot_product_of(s, attention, schema.scale, schema.mask);
  // Eager rejects any other.
  decline_if(call.term &&
             std::ranges::count(std::array{DType::Bool, DType::F32, s.dtype()}, s.traced(schema.mask).dtype) == 0);
  call.is_causal = s.flag(schema.is_causal);
  // That kernel alone lines the last query up with the last key.
  decline_if(call.is_causal && op == kFlash && !(attention.sizes()[2] == attention.sizes()[3]));

  const std::string_view reason = reason_for_library(
      s.options(), attention.heads(),
      {.skips = static_cast<bool>(call.parts.plain),
       .has_computed_bias = call.parts.bias && is_computed_for_each_score(expand(call.parts.bias, attention.sizes())),
       .has_few_queries = attention.has_few_queries(),
       .has_moderate_mask = call.parts.is_moderate,
       .feeds_library_backward = s.results().size() > 1 && s.results()[1] >= 0 && s.values().is_read(s.results()[1]),
       .is_small = !s.runs_gpu_kernels() && is_small(s, attention.sizes())});
  decline_if(!reason.empty(), reason);
  return results_of(s, attention.forward(slots_of(s, attention, call)));
}

}  // namespace cupola::lowering
