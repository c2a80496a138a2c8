// Ops that move elements in regular patterns.

#include <algorithm>

#include "backend/lowering/attention/square_work.h"
#include "backend/lowering/table.h"
#include "ir/trace/builtins.h"

namespace cupola::lowering {
namespace {

constexpr int kMostSelections = 3;
constexpr int kMostSelectionsInMask = 32;

Value join(const Site& s, std::vector<Value> parts, int axis) {
  std::erase_if(parts, [&](Value part) { return part.size(axis) == 0; });
  return parts.size() == 1 ? parts[0] : s.builder().concat(std::move(parts), axis);
}

// `x` with `fill`, which has no axes, on both sides along one axis.
Value pad(const Site& s, Value x, int axis, const Index& before, const Index& after, Value fill) {
  const auto margin = [&](const Index& width) {
    Shape sizes = x.sizes();
    sizes[axis] = width;
    return expand(fill, sizes);
  };
  return join(s, {margin(before), x, margin(after)}, axis);
}

Results cat(const Site& s, bool stack) {
  Shape sizes = s.result().sizes;
  if (product(sizes) == 0) return {};
  const int axis = s.axis(1, s.result().rank());
  const Site tensors = s.list(0);
  std::vector<Value> parts;
  for (int k = 0; k < tensors.count(); ++k) {
    Shape own = tensors.traced(k).sizes;
    if (product(own) == 0) continue;  // An empty part may be of any rank.
    if (stack) own.insert(own.begin() + axis, 1);
    decline_if(own.size() != sizes.size());
    sizes[axis] = own[axis];
    parts.push_back(expand(reshape(tensors.as(k, s.dtype()), own), sizes));
  }
  return join(s, parts, axis);
}

Value constant_pad(const Site& s) {
  const Shape widths = s.shape(1);
  const Value fill = s.as(2, s.dtype());
  Value x = s.tensor(0);
  if (product(x.sizes()) == 0 || product(s.result().sizes) == 0) return fill;
  for (size_t k = 0; k + 1 < widths.size(); k += 2) {
    const int axis = x.rank() - 1 - static_cast<int>(k / 2);
    const Index cut_before = max(-widths[k], 0);
    const Index cut = cut_before + max(-widths[k + 1], 0);
    if (cut != 0) x = s.builder().slice(x, axis, cut_before, x.size(axis) - cut);
    x = pad(s, x, axis, max(widths[k], 0), max(widths[k + 1], 0), fill);
  }
  return x;
}

// Where a slice starts, as Python finds it.
Index slice_start(const Site& s, int i, const Index& size) {
  const Index given = s.has(i) ? s.index(i) : 0;
  if (is_nonnegative(given)) return min(given, size);
  decline_if(!is_nonnegative(-given - 1));
  return max(given + size, 0);
}

// The same for a symbolic start of unknown sign, which needs no clamping if the part is not empty.
Index position_from_either_end(const Index& given, const Index& size) {
  if (is_nonnegative(given)) return given;
  return is_nonnegative(-given - 1) ? given + size : given % size;
}

bool has_selections(Value x, int count) {
  return count == 0 || (x.node().maps(Op::Where) && has_selections(x.operand(2), count - 1));
}

// Unlike padding, this reads the part under no guard, for each of which a kernel would compute the base again.
Value select_range(const Site& s, Value base, Value part, int axis, const Index& start) {
  const Shape& sizes = s.result().sizes;
  const Index length = part.size(axis);
  std::vector<Index> at = axis_variables(sizes);
  const Value offset = s.iota(sizes, at[axis] - start);
  const Value is_inside = (offset >= 0) & (offset < size_like(offset, length));
  at[axis] = max(min(at[axis] - start, length - 1), 0);
  const auto placed = [&](Value x) { return x.rank() == 0 ? x : s.builder().reindex(x, sizes, at); };
  // An update of a box arrives as an update of a slice inside another.
  if (part.node().maps(Op::Where) && part.operand(2).id() == s.builder().slice(base, axis, start, length).id())
    return where(is_inside & placed(part.operand(0)), placed(part.operand(1)), base);
  return where(is_inside, placed(part), base);
}

// `part`, placed along an axis of `base`, or of zeros if there is no base.
Value embed(const Site& s, Value base, Value part, int axis, const Index& start, const Index& step) {
  const Shape& sizes = s.result().sizes;
  const Value zero = s.filled({}, 0, s.dtype());
  if (product(part.sizes()) == 0) return base ? base : zero;
  Shape part_sizes = sizes;
  part_sizes[axis] = part.size(axis);
  if (part_sizes == sizes) return part;
  part = expand(part, part_sizes);

  // A scatter into an input can be done in place.
  bool into_memory = base && base.node().is<node::Input, node::Scatter>();
  // Selecting costs every element something for each update, so a long chain of them goes to memory too.
  const bool is_for_mask = base && s.values().is_mask_work(s.results()[0]);
  const int most_selections = is_for_mask ? kMostSelectionsInMask : kMostSelections;
  into_memory |= base && has_selections(base, most_selections);
  if (is_for_mask && !into_memory && step == 1 && is_nonnegative(part.size(axis) - 1))
    return select_range(s, base, part, axis, start);
  const bool interleaves = step.constant() > 1 && part.size(axis) * step == sizes[axis];
  if (interleaves && !into_memory) {
    std::vector<Index> at = axis_variables(sizes);
    const Value phase = s.iota(sizes, at[axis] % step);
    at[axis] = at[axis] / step;
    return where(equal(phase, size_like(phase, start)), s.builder().reindex(part, sizes, at), base ? base : zero);
  }
  if (into_memory || step != 1) {
    std::vector<Index> at = axis_variables(part_sizes);
    at[axis] = start + at[axis] * step;
    return s.builder().scatter(base ? base : expand(zero, sizes), part, at, {}, Update::Distinct);
  }
  const Value padded = pad(s, part, axis, start, sizes[axis] - start - part.size(axis), zero);
  if (!base) return padded;
  // Reading the base in one place keeps a chain of updates linear in size.
  const Value offset = s.iota(sizes, axis_variables(sizes)[axis] - start);
  return where((offset >= 0) & (offset < size_like(offset, part.size(axis))), expand(padded, sizes), base);
}

// Arguments 2 to 5 are: dim, start, end, step.
Value embed_slice(const Site& s, Value base, int part) {
  const int axis = s.axis(2, s.result().rank());
  return embed(s, base, s.as(part, s.dtype()), axis, slice_start(s, 3, s.result().sizes[axis]), s.index(5));
}

// Arguments 2 and 3 are: dim, index.
Value embed_selection(const Site& s, Value base, int part) {
  const int axis = s.axis(2, s.result().rank());
  Shape sizes = s.traced(part).sizes;
  sizes.insert(sizes.begin() + axis, 1);
  const Index at = position_from_either_end(s.index(3), s.result().sizes[axis]);
  return embed(s, base, reshape(s.as(part, s.dtype()), sizes), axis, at, 1);
}

Value diagonal_scatter(const Site& s) {
  const Value base = s.tensor(0);
  const Value diagonal = s.as(1, s.dtype());
  const int rows = s.axis(3, base.rank());
  const int columns = s.axis(4, base.rank());
  decline_if(rows == columns);
  const Index first_row = max(-s.index(2), 0);
  const Index first_column = max(s.index(2), 0);
  Shape sizes;
  for (int axis = 0; axis < base.rank(); ++axis) {
    if (axis != rows && axis != columns) sizes.push_back(base.size(axis));
  }
  sizes.push_back(max(min(base.size(rows) - first_row, base.size(columns) - first_column), 0));
  s.require_same(diagonal.sizes(), sizes);
  if (product(diagonal.sizes()) == 0) return base;

  const std::vector<Index> from = axis_variables(diagonal.sizes());
  std::vector<Index> at(base.rank());
  auto next = from.begin();
  for (int axis = 0; axis < base.rank(); ++axis) {
    if (axis != rows && axis != columns) at[axis] = *next++;
  }
  at[rows] = from.back() + first_row;
  at[columns] = from.back() + first_column;
  return s.builder().scatter(base, diagonal, at, {}, Update::Distinct);
}

Value as_strided_scatter(const Site& s) {
  const Type& whole = s.traced(0);
  const Shape sizes = s.shape(2);
  const Shape strides = s.shape(3);
  const Index offset = s.has(4) ? s.index(4) - s.values().traced(s.id(0)).storage_offset : 0;
  const std::optional<Axes> order = dense_order(whole.sizes, whole.strides, s.hints());
  decline_if(!order || product(sizes) == 0 || (s.has(4) && s.values().is_in_input(s.id(0))) ||
             !stays_within(sizes, strides, offset, product(whole.sizes), s.hints()));

  const Value part = expand(s.as(1, s.dtype()), sizes);
  const std::optional<Axes> part_order = dense_order(sizes, strides, s.hints());
  if (part_order && product(sizes) == product(whole.sizes)) {
    const Index address = address_of(axis_variables(whole.sizes), whole.strides);
    return s.builder().reindex(part, whole.sizes, unflatten(address, sizes, *part_order));
  }
  const Index address = offset + address_of(axis_variables(sizes), strides);
  for (size_t axis = 0; axis < sizes.size(); ++axis) decline_if(strides[axis] == 0 && sizes[axis] != 1);
  const Update update = part_order ? Update::Distinct : Update::Replace;
  return s.builder().scatter(s.tensor(0), part, unflatten(address, whole.sizes, *order), {}, update);
}

Value flip(const Site& s) {
  const Value x = with_an_axis(s.tensor(0));
  const Site dims = s.list(1);
  std::vector<Index> at = axis_variables(x.sizes());
  for (int k = 0; k < dims.count(); ++k) {
    const int axis = dims.axis(k, x.rank());
    at[axis] = x.size(axis) - 1 - at[axis];
  }
  return s.builder().reindex(x, x.sizes(), at);
}

Value roll(const Site& s) {
  const Shape shifts = s.shape(1);
  const Site dims = s.list(2);
  const Index count = product(s.traced(0).sizes);
  if (count == 0 || count == 1) return s.tensor(0);
  const Value x = dims.count() == 0 ? reshape(s.tensor(0), {count}) : s.tensor(0);
  std::vector<Index> at = axis_variables(x.sizes());
  for (int k = 0; k < static_cast<int>(shifts.size()); ++k) {
    const int axis = dims.count() == 0 ? 0 : dims.axis(k, x.rank());
    at[axis] = (at[axis] + -shifts[k] % x.size(axis)) % x.size(axis);
  }
  return s.builder().reindex(x, x.sizes(), at);
}

Results repeat(const Site& s) {
  const Value x = s.tensor(0);
  const Shape& sizes = s.result().sizes;
  if (product(sizes) == 0) return {};
  std::vector<Index> at = axis_variables(sizes);
  at.erase(at.begin(), at.end() - x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) at[axis] = at[axis] % x.size(axis);
  return s.builder().reindex(x, sizes, at);
}

Value triangle(const Site& s, bool upper) {
  const Value x = s.tensor(0);
  const std::vector<Index> at = axis_variables(x.sizes());
  const Value diagonal = s.iota(x.sizes(), at.at(x.rank() - 1) - at.at(x.rank() - 2));
  const Value edge = s.as(1, DType::I64);
  return where(upper ? diagonal >= edge : diagonal <= edge, x, s.filled({}, 0, s.dtype()));
}

Value strip(const Site& s) {
  const Value x = s.tensor(0);
  const int axis = s.axis(1, x.rank());
  if (s.has(4)) never_store_work_for(x, AxisSet{1} << axis | AxisSet{1} << s.axis(4, x.rank()));
  const Shape& sizes = s.result().sizes;
  const Index last_start = (x.size(axis) - sizes[axis]).as_size();
  // The tuner makes up the tensors that it times a kernel on.
  const Value start = minimum(maximum(s.tensor(2), 0), size_like(s.tensor(2), last_start));
  std::vector<Index> at = axis_variables(sizes);
  at[axis] = at[axis] + Index::variable(Role::Indirect, 0, last_start + 1);
  return s.builder().reindex(x, sizes, at, {start});
}

}  // namespace

void add_rearrangements(Table& table) {
  table.add("cat", [](const Site& s) { return cat(s, false); });
  table.add("stack", [](const Site& s) { return cat(s, true); });
  table.add("constant_pad_nd", constant_pad);
  table.add("slice_scatter", [](const Site& s) { return embed_slice(s, s.tensor(0), 1); });
  table.add("slice_backward", [](const Site& s) { return embed_slice(s, {}, 0); });
  table.add("select_scatter", [](const Site& s) { return embed_selection(s, s.tensor(0), 1); });
  table.add("select_backward", [](const Site& s) { return embed_selection(s, {}, 0); });
  table.add("diagonal_scatter", diagonal_scatter);
  table.add("as_strided_scatter", as_strided_scatter);
  table.add(builtins::kStrip, strip);
  table.add("flip", flip);
  table.add("roll", roll);
  table.add("repeat", repeat);
  table.add("tril", [](const Site& s) { return triangle(s, false); });
  table.add("triu", [](const Site& s) { return triangle(s, true); });
}

}  // namespace cupola::lowering
