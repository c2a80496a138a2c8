#include "backend/lowering/selection.h"

#include <algorithm>
#include <bit>

#include "backend/lowering/assumptions.h"
#include "backend/lowering/variation.h"

namespace cupola::lowering {
namespace {

// Each place costs every element of its row two instructions.
constexpr int64_t kFewPlaces = 8;
constexpr int64_t kShortRow = 1024;
// Segments are counted in I32.
constexpr int64_t kMostSegments = int64_t{1} << 30;
// On an H200, sorting an entry takes as long as the atomics of so many elements, and starting to sort as so many.
constexpr int64_t kElementsInSortOfEntry = 96;
constexpr int64_t kElementsInSort = 256 << 10;  // For each multiprocessor.
constexpr int64_t kFewestRowsToPlace = 4;

// Many wide rows that meet in few places, as a graph's messages do. Neighbours with one place share an atomic.
bool pays_to_sort(const Site& s, Value base, const Selection& to) {
  if (!s.runs_gpu_kernels()) return false;
  const Target target = s.options().target_at(s.place());
  if (!target.has_vector_atomics()) return false;
  if (widened(base.dtype()) != DType::F32 || base.rank() < 2 || to.indices.size() != 1) return false;
  std::vector<Index> by_rows = axis_variables(to.sizes);
  by_rows.at(0) = indirect(0, base.size(0));
  if (to.coordinates != by_rows || varying_axes(expand(to.indices[0], to.sizes)) != 1) return false;
  const int64_t width = product(Shape(to.sizes.begin() + 1, to.sizes.end())).constant().value_or(0);
  if (width % 4 != 0 || !is_known_at_entry(s.builder().graph(), to.sizes[0] + base.size(0))) return false;
  const int64_t entries = value_of(s, to.sizes[0]);
  return entries * (width - kElementsInSortOfEntry) >= kElementsInSort * target.multiprocessors &&
         entries >= kFewestRowsToPlace * value_of(s, base.size(0)) && is_at_most(s, base.size(0), INT32_MAX);
}

Value accumulate_sorted(const Site& s, Value base, const Selection& to, Value source, Value mask) {
  Builder& builder = s.builder();
  std::vector<Index> at(to.sizes.size(), 0);
  at[0] = axis_variables({to.sizes[0]})[0];
  const Value places = builder.reindex(expand(to.indices[0], to.sizes), {to.sizes[0]}, at).to(DType::I64);
  // A radix sort takes a pass for each byte.
  const bool is_short = is_nonnegative(UINT16_MAX - base.size(0));
  const int64_t lowest = is_short ? INT16_MIN : 0;
  const auto [keys, order] = s.values().sorted((places + lowest).to(is_short ? DType::I16 : DType::I32));
  at = axis_variables(to.sizes);
  at[0] = indirect(0, to.sizes[0]);
  const auto in_order = [&, positions = over_features(order, to.sizes)](Value x) {
    return builder.reindex(expand(x, to.sizes), to.sizes, at, {positions});
  };
  return builder.scatter(base, in_order(source), to.coordinates,
                         {over_features(keys.to(DType::I64) - lowest, to.sizes)}, Update::Add,
                         mask ? in_order(mask) : mask);
}

}  // namespace

Selection along_axis(Value x, int axis, Value index) {
  decline_if(x.size(axis) == 0);
  const Shape inserted = index.sizes();
  Shape sizes = x.sizes();
  sizes.insert(sizes.erase(sizes.begin() + axis), inserted.begin(), inserted.end());
  std::vector<Index> at = axis_variables(sizes);
  at.insert(at.erase(at.begin() + axis, at.begin() + axis + index.rank()), indirect(0, x.size(axis)));
  Shape aligned = inserted;
  aligned.resize(sizes.size() - axis, 1);
  return {sizes, at, {expand(reshape(checked_index(index, x.size(axis)), aligned), sizes)}};
}

Selection elementwise(Value x, int axis, Value index) {
  decline_if(x.size(axis) == 0 || index.rank() != x.rank() || product(index.sizes()) == 0);
  std::vector<Index> at = axis_variables(index.sizes());
  at[axis] = indirect(0, x.size(axis));
  return {index.sizes(), at, {checked_index(index, x.size(axis), Fault::IndexOutOfBounds)}};
}

Value scattered_source(const Site& s, const Shape& sizes) {
  const Value source = s.as(3, s.dtype());
  return source.rank() == 0 ? source : s.builder().reindex(source, sizes, axis_variables(sizes));
}

bool has_few_places(const Site& s, Value base, const Selection& to) {
  if (!s.runs_gpu_kernels()) return false;
  const Shape sizes = base.sizes();
  // A real scatter may work in the memory of these, and leave the rest of the row alone.
  if (s.values().is_in_input(s.id(0)) || s.values().is_blank(s.id(0)) || base.node().is<node::Scatter>()) return false;
  return s.axis(1, base.rank()) == base.rank() - 1 && std::equal(sizes.begin(), sizes.end() - 1, to.sizes.begin()) &&
         to.sizes.back().constant().value_or(kFewPlaces + 1) <= kFewPlaces && sizes.back().range().high <= kShortRow;
}

Value update_few_places(Value base, const Selection& to, Value source,
                        const std::function<Value(Value, Value)>& combine) {
  Builder& builder = base.builder();
  const Shape sizes = base.sizes();
  std::vector<Index> at = axis_variables(sizes);
  const Value position = builder.iota(sizes, at.back(), base.place()).to(DType::I32);
  for (int64_t place = 0; place < to.sizes.back().constant(); ++place) {
    at.back() = place;
    const auto of_row = [&](Value x) { return builder.reindex(expand(x, to.sizes), sizes, at); };
    base = where(equal(position, of_row(to.indices[0]).to(DType::I32)), combine(base, of_row(source)), base);
  }
  return base;
}

bool needs_sorting(const Site& s) { return s.must_be_ordered() && is_float(s.dtype()); }

Value sorted_add(Value base, const std::vector<Value>& indices, Value source) {
  Builder& builder = base.builder();
  const auto tensor = [&](Value x) {
    Type type = contiguous_type(x);
    type.place = base.place();
    return Argument{Reference{builder.materialize(x, type).id()}};
  };
  Argument::List list;
  for (const Value& index : indices) list.push_back(index ? tensor(index) : Argument());
  const Call call{.op = "aten::index_put", .arguments = {tensor(base), {list}, tensor(source), {true}}};
  return builder.result(builder.call(call), 0, contiguous_type(base));
}

Value accumulate(const Site& s, Value base, const Selection& to, Value source, Value mask) {
  decline_if(needs_sorting(s));
  const DType dtype = is_float(base.dtype()) || size_of(base.dtype()) >= 4 ? widened(base.dtype()) : DType::I32;
  if (pays_to_sort(s, base, to)) return accumulate_sorted(s, base.to(dtype), to, source.to(dtype), mask);
  return s.builder().scatter(base.to(dtype), expand(source.to(dtype), to.sizes), to.coordinates, to.indices,
                             Update::Add, mask);
}

Value segment_of(const Site& s, Value starts, Value position) {
  const Index count = starts.size(0);
  const auto last = static_cast<uint64_t>(std::min(count.range().high, kMostSegments) - 1);
  Value segment = s.filled(position.sizes(), 0, DType::I32);
  for (auto step = static_cast<int64_t>(std::bit_floor(last)); step > 0; step /= 2) {
    const Value probe = minimum(segment + step, size_like(segment, count - 1));
    segment =
        where(s.builder().reindex(starts, probe.sizes(), {indirect(0, count)}, {probe}) <= position, probe, segment);
  }
  return segment;
}

}  // namespace cupola::lowering
