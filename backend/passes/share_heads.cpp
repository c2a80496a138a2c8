// Removes the copies that repeat the heads of keys and values for grouped-query attention. For a call that needs
// gradients, python/cupola/_compile/attention_calls.py does so before autograd.
#include "backend/fallback/attention.h"
#include "backend/passes/attention/library.h"
#include "backend/passes/attention/repeated_heads.h"
#include "ir/trace/builtins.h"

namespace cupola::passes {
namespace {

struct GroupedAttention {
  const TraceCall& call;
  const AttentionOperator& op;
  Tensor query;
  RepeatedHeads key;
  RepeatedHeads value;
  Tensor result;
};

std::optional<GroupedAttention> grouped_attention(const Uses& uses, const TraceCall& call) {
  const AttentionOperator* op = attention_operator(call);
  if (!op || !uses.has_one_live_result(call)) return std::nullopt;
  const std::optional<Tensor> query = uses.argument(call, 0);
  const std::optional<Tensor> result = uses.result(call);
  if (!query || !result || query->rank() != 4) return std::nullopt;
  // Nothing but the repetition may make the heads match.
  // The kernels take no groups beside side products.
  if (call.call.op == builtins::kAttention && !references_in(call.call.arguments.at(whole_attention::kSides)).empty())
    return std::nullopt;
  const auto repeated = [&](int position) -> std::optional<RepeatedHeads> {
    const std::optional<Tensor> x = uses.argument(call, position);
    const bool matches = x && x->rank() == 4 && x->size(0) == query->size(0) && x->size(1) == query->size(1);
    return matches && x->dtype() == query->dtype() ? find_repeated_heads(uses, *x, call) : std::nullopt;
  };
  const std::optional<RepeatedHeads> key = repeated(1);
  const std::optional<RepeatedHeads> value = key ? repeated(2) : std::nullopt;
  if (!value || key->times != value->times) return std::nullopt;
  return GroupedAttention{call, *op, *query, *key, *value, *result};
}

// With many queries, the time goes into arithmetic, and a mask for all of them would be the larger copy.
bool is_worth_folding(const GroupedAttention& attention) {
  const std::vector<Argument>& arguments = attention.call.call.arguments;
  const Index& queries = attention.query.size(2);
  return constant_of(arguments.at(attention.op.dropout)) == 0 &&
         constant_of(arguments.at(attention.op.is_causal)) == 0 &&
         (queries == 1 || is_nonnegative(attention.query.size(3) - queries));
}

// From [batch, heads, queries, keys] to [batch, groups, heads / groups * queries, keys]. What was expanded stays so.
View folded_mask(Rewriter& r, const View& mask, const Index& groups, const Index& times) {
  const Shape folded = {mask.sizes[0], groups, times * mask.sizes[2], mask.sizes[3]};
  if (const std::optional<View> view = reshaped(mask, folded)) return *view;
  const Shape& strides = mask.strides;
  const View split = unexpanded({mask.tensor,
                                 {folded[0], groups, times, mask.sizes[2], folded[3]},
                                 {strides[0], strides[1] * times, strides[1], strides[2], strides[3]}},
                                2);
  const Tensor copy = copy_of_mask(r, r.view(split));
  const View merged(copy, {copy.size(0), copy.size(1), folded[2], folded[3]},
                    {copy.stride(0), copy.stride(1), copy.stride(3), 1});
  return broadcast(merged, folded).value();
}

class Sharing {
 public:
  Sharing(Rewriter& r, const GroupedAttention& attention) : r_(r), attention_(attention) {}

  void pass_fewer_heads() { r_.replace(attention_.result, call_with_shared_heads(attention_.result.type())); }

  // The queries of a group become further queries of one head.
  void fold_groups(const PassContext& context) {
    const AttentionOperator& op = attention_.op;
    const Tensor old = attention_.query;
    const Shape& key = attention_.key.source.sizes;
    const Index& times = attention_.key.times;
    const std::optional<Tensor> mask = r_.argument(attention_.call, op.mask);
    if (mask) {
      const std::optional<View> whole = broadcast(*mask, {old.size(0), old.size(1), old.size(2), key[2]});
      if (!whole) return;
      const View folded = folded_mask(r_, *whole, key[1], times);
      // The others broadcast a mask by themselves, and may first convert it.
      arguments_[op.mask] = r_.view(op.name == kEfficientAttention ? folded : unexpanded(folded, 3));
    }
    const Tensor query = r_.reshape(old, {old.size(0), key[1], times * old.size(2), old.size(3)});
    arguments_[0] = query;
    const Type type = attention_result(r_, context, op.name, query, attention_.result, mask.has_value());
    r_.replace(attention_.result, r_.reshape(call_with_shared_heads(type), attention_.result.sizes()));
  }

 private:
  Tensor call_with_shared_heads(const Type& result) {
    arguments_[1] = attention_operand(r_, attention_.key.source, result.dtype);
    arguments_[2] = attention_operand(r_, attention_.value.source, result.dtype);
    return r_.emit(attention_.call.call.op, arguments_, result);
  }

  Rewriter& r_;
  const GroupedAttention& attention_;
  std::vector<Argument> arguments_ = attention_.call.call.arguments;
};

}  // namespace

Trace share_heads(Trace trace, const PassContext& context) {
  return rewrite(std::move(trace), [&](Rewriter& r, const TraceCall& call) {
    const std::optional<GroupedAttention> found = grouped_attention(r, call);
    if (!found) return;
    if (found->op.takes_fewer_key_heads) {
      Sharing(r, *found).pass_fewer_heads();
    } else if (is_worth_folding(*found)) {
      Sharing(r, *found).fold_groups(context);
    }
  });
}

}  // namespace cupola::passes
