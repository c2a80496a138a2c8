// A score has a query, a key and a distance, and any two of them give the third. So the scores can be laid out with the
// lines whose gradient is wanted as the rows, and the lines that those are multiplied by as the columns. That gradient
// is then a weighted sum of the columns, in which every other product is a side product. Nothing needs atomics.
#include "backend/lowering/attention/side_gradient.h"

#include <numbers>

#include "backend/lowering/formulas.h"
#include "backend/lowering/variation.h"

namespace cupola::lowering {
namespace {

using Side = node::Attention::Side;

constexpr int kBlock = 64;  // Of rows and of columns, in the table.

enum class Along : uint8_t { Queries, Keys, DistancesFromQuery, DistancesFromKey };

bool is_distance(Along along) { return along >= Along::DistancesFromQuery; }

std::pair<Along, Along> axes_of(Side kind) {
  if (kind == Side::ByKey) return {Along::Keys, Along::DistancesFromKey};
  return {Along::Queries, kind == Side::Direct ? Along::Keys : Along::DistancesFromQuery};
}

Index clamped(const Index& position, const Index& count) { return max(min(position, count - 1), 0); }

class ScoreGrid {
 public:
  ScoreGrid(Shape scores, Side kind, bool rows_are_first)
      : scores_(std::move(scores)), kind_(kind), rows_are_first_(rows_are_first) {
    std::tie(rows_, columns_) = axes_of(kind);
    if (!rows_are_first) std::swap(rows_, columns_);
    sizes_ = {scores_[0], scores_[1], count(rows_), count(columns_)};
  }

  Value rows_of(const SideLines& side) const { return by_rows(rows_are_first_ ? side.first : side.second, rows_); }
  Value columns_of(const SideLines& side) const { return rows_are_first_ ? side.second : side.first; }
  // From the order of the rows to that of their lines.
  Value in_order(Value rows) const { return by_rows(rows, rows_); }

  SideLines laid_out(const SideLines& side) const {
    auto [first, second] = axes_of(side.kind);
    Value a = side.first;
    Value b = side.second;
    const auto follows = [](Along along, Along axis) {
      return along == axis || (is_distance(along) && is_distance(axis));
    };
    if (follows(second, rows_) || (!follows(first, rows_) && follows(second, columns_))) {
      std::swap(first, second);
      std::swap(a, b);
    }
    const Index diagonals = sizes_[2] + sizes_[3] - 1;
    if (!follows(first, rows_)) {
      return {Side::ByKey, by_columns(a, first),
              moved(b, diagonals, [&](const Index& line) { return position(second, line, sizes_[3] - 1); })};
    }
    if (follows(second, columns_)) return {Side::Direct, by_rows(a, first), by_columns(b, second)};
    return {Side::ByQuery, by_rows(a, first),
            moved(b, diagonals, [&](const Index& line) { return position(second, sizes_[2] - 1, line); })};
  }

  // Where there is no score, it has that of a neighbour.
  Value laid_out(Value slot) const {
    const std::vector<Index> at = axis_variables(sizes_);
    return slot.builder().reindex(expand(slot, scores_), sizes_,
                                  {at[0], at[1], clamped(position(Along::Queries, at[2], at[3]), scores_[2]),
                                   clamped(position(Along::Keys, at[2], at[3]), scores_[3])});
  }

  Value has_score(const Site& s) const {
    const std::vector<Index> at = axis_variables(sizes_);
    const Index line = position(third(), at[2], at[3]);
    return (s.iota(sizes_, line) >= 0) & (s.iota(sizes_, count(third()) - 1 - line) >= 0);
  }

  BlockTable laid_out(const Site& s, const BlockTable& table) const {
    BlockTable own = {in_any_block(table.needed, table), in_any_block(table.mixed, table), kBlock, kBlock};
    if (kind_ == Side::Direct) return own;
    const Shape blocks = {ceil_div(sizes_[2], kBlock), ceil_div(sizes_[3], kBlock)};
    const std::vector<Index> at = axis_variables(blocks);
    const auto [least, span] = extent_in_block(third(), at[0], at[1]);
    const Value above = s.iota(blocks, least);
    const Value below = s.iota(blocks, count(third()) - 1 - least);
    own.needed = own.needed & (above > -span) & (below >= 0);
    own.mixed = own.mixed | (above < 0) | (below < span - 1);
    return own;
  }

 private:
  Index count(Along along) const {
    return is_distance(along) ? scores_[2] + scores_[3] - 1 : scores_[along == Along::Queries ? 2 : 3];
  }

  // Beside a distance: the one of query and key that is on neither axis.
  Along third() const { return kind_ == Side::ByKey ? Along::Queries : Along::Keys; }

  // Beside a distance the rows run backwards, so that the third line is the same all along a diagonal.
  Index position(Along along, const Index& row, const Index& column) const {
    const Index held = kind_ == Side::Direct ? row : sizes_[2] - 1 - row;
    const Index& first = rows_are_first_ ? held : column;
    const Index& second = rows_are_first_ ? column : held;
    const Index other = kind_ == Side::Direct ? second : second + first - (count(axes_of(kind_).first) - 1);
    const Index& query = kind_ == Side::ByKey ? other : first;
    const Index& key = kind_ == Side::ByKey ? first : other;
    if (!is_distance(along)) return along == Along::Queries ? query : key;
    return along == Along::DistancesFromQuery ? key - query + scores_[2] - 1 : query - key + scores_[3] - 1;
  }

  template <class Place>
  static Value moved(Value lines, const Index& count, const Place& place) {
    const Shape sizes = {lines.size(0), lines.size(1), count, lines.size(3)};
    std::vector<Index> at = axis_variables(sizes);
    at[2] = clamped(place(at[2]), lines.size(2));
    return lines.builder().reindex(lines, sizes, at);
  }

  Value by_rows(Value lines, Along along) const {
    return moved(lines, sizes_[2], [&](const Index& line) { return position(along, line, 0); });
  }

  Value by_columns(Value lines, Along along) const {
    return moved(lines, sizes_[3], [&](const Index& line) { return position(along, 0, line); });
  }

  // The least query or key in a block, and how many it spans.
  std::pair<Index, int64_t> extent_in_block(Along along, const Index& down, const Index& across) const {
    Index least = position(along, down * kBlock, across * kBlock);
    int64_t span = 1;
    for (const Index& next : {position(along, 1, 0), position(along, 0, 1)}) {
      const int64_t step = (next - position(along, 0, 0)).constant().value() * (kBlock - 1);
      least = least + std::min<int64_t>(step, 0);
      span += std::abs(step);
    }
    return {least, span};
  }

  // Whether it holds in any of the table's blocks that one of the grid's touches.
  Value in_any_block(Value condition, const BlockTable& table) const {
    if (condition.rank() == 0) return condition;
    const Shape given = {scores_[0], scores_[1], ceil_div(scores_[2], table.block_queries),
                         ceil_div(scores_[3], table.block_keys)};
    const Value source = without_repeats(expand(condition.to(DType::I32), given));
    Shape sizes = {source.size(0), source.size(1), ceil_div(sizes_[2], kBlock), ceil_div(sizes_[3], kBlock)};
    const Shape blocks = sizes;
    const std::array<std::pair<Along, int>, 2> axes = {
        {{Along::Queries, table.block_queries}, {Along::Keys, table.block_keys}}};
    for (int axis = 2; const auto& [along, block] : axes)
      sizes.emplace_back(source.size(axis++) == 1 ? 1 : (extent_in_block(along, 0, 0).second + block - 2) / block + 1);
    const std::vector<Index> at = axis_variables(sizes);
    std::vector<Index> read = {at[0], at[1]};
    for (int axis = 2; const auto& [along, block] : axes) {
      const auto [least, span] = extent_in_block(along, at[2], at[3]);
      const Index line = clamped(least + min(at[axis + 2] * block, span - 1), count(along));
      read.push_back(source.size(axis++) == 1 ? 0 : line / block);
    }
    Builder& builder = condition.builder();
    return reshape(builder.reduce(Fold::Max, builder.reindex(source, sizes, read), {4, 5}, true), blocks) > 0;
  }

  Shape scores_;
  Side kind_;
  bool rows_are_first_;
  Along rows_ = Along::Queries;
  Along columns_ = Along::Keys;
  Shape sizes_;
};

// As weight_again() in kernels/cuda/attention/tiled.cuh.
Value scaled_exponent(Value score, double scale, Value log_total, DType dtype) {
  constexpr double kHuge = 0x1p22;
  const Value factor = score.like(scale * std::numbers::log2e);
  const Value rounded = score * factor - log_total;
  return is_half(dtype) ? rounded : where(abs(log_total) < kHuge, fma(score, factor, -log_total), rounded);
}

// As node::Attention describes it for the other passes.
Value gradient_of_product(const Site& s, const AttentionBuilder& attention, const SwappedAttention& swapped, int number,
                          bool is_masked) {
  const Slots& slots = swapped.slots;
  const auto of_row = [&](Value x) { return over_features(s.values().stored(x), attention.sizes()); };
  const Value score = is_masked ? slots.masked : slots.score;
  const Value log_total = of_row(swapped.pullback.log_total);
  const Value exponent = slots.scale
                             ? scaled_exponent(score, *slots.scale, log_total, attention.heads().dtype)
                             : fma(score - of_row(swapped.pullback.peak), score.like(std::numbers::log2e), -log_total);
  const Value pull = attention.side_products(static_cast<int>(slots.sides.size()));
  const Value gradient =
      apply(Op::FastExp2, exponent) * ((slots.dropout ? pull * slots.dropout : pull) - of_row(swapped.pullback.delta));
  const Value scaled = times_factor(gradient, swapped.call.sides[number], swapped.call, is_masked);
  return is_masked || swapped.call.parts.bias ? zero_unless(not_equal(score, -kInfinity), scaled) : scaled;
}

}  // namespace

Value side_gradient(const Site& s, const AttentionBuilder& attention, const SwappedAttention& swapped, int number,
                    bool of_first, DType dtype) {
  const SideLines& wanted = swapped.slots.sides[number];
  const ScoreGrid grid(attention.sizes(), wanted.kind, of_first);
  Slots slots{.score = grid.laid_out(gradient_of_product(s, attention, swapped, number, false)),
              .masked = grid.laid_out(gradient_of_product(s, attention, swapped, number, true)),
              .table = grid.laid_out(s, swapped.slots.table),
              .sides = swapped.slots.sides,
              .queries_of_scores = attention.sizes()[2]};
  if (wanted.kind != Side::Direct) slots.masked = zero_unless(grid.has_score(s), slots.masked);
  slots.sides[number] = swapped.own;
  slots.sides.push_back(swapped.pulls);
  for (SideLines& side : slots.sides) side = grid.laid_out(side);

  const Value rows = grid.rows_of(wanted);
  const Value columns = grid.columns_of(wanted);
  const std::vector<Value> operands = operands_with({rows, columns, columns}, slots);
  const Value one = expand(s.literal(1, DType::F32), {rows.size(0), rows.size(1), rows.size(2)});
  attention.never_store(swapped.slots);
  const Value pass = add_pass(s, node::Attention::Pass::Weighted, slots, operands);
  return grid.in_order(s.builder().attention_result(pass, {node::AttentionResult::Kind::Gradient},
                                                    contiguous_type(dtype, s.place(), rows.sizes()), {one}));
}

}  // namespace cupola::lowering
