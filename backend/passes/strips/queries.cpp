#include "backend/passes/strips/queries.h"

#include "ir/strides.h"

namespace cupola::passes {
namespace {

Shape strides_in(Tensor base, Tensor x) {
  Shape strides = View(x).strides;
  for (Index& stride : strides) stride = stride_unless_empty(stride, base.sizes());
  return strides;
}

// In memory, from one query to the next.
Index step_of(Tensor x, Tensor base, const QueryAxis& at) { return strides_in(base, x)[at.axis] * at.inner; }

Index offset_in(Tensor base, Tensor x) { return x.value->storage_offset - base.value->storage_offset; }

// How often a distance in memory passes over all the queries.
Index rounds_in(const Index& distance, const Index& step, const Queries& queries) {
  const Index round = step * queries.count;
  return distance.evaluate(queries.sizes) < round.evaluate(queries.sizes) ? 0 : distance / round.as_size();
}

std::optional<QueryAxis> axis_at_step(Tensor x, Tensor base, const Index& step, const Queries& queries) {
  const auto beyond_rounds = [&](const Index& distance) {
    return distance - rounds_in(distance, step, queries) * step * queries.count;
  };
  const Shape strides = strides_in(base, x);
  std::optional<QueryAxis> found;
  Index reach = beyond_rounds(offset_in(base, x));
  for (int axis = 0; axis < x.rank(); ++axis) {
    const std::optional<Index> inner = exact_quotient(step, strides[axis]);
    const bool is_it = !found && inner && queries.lie_along(x, {axis, *inner});
    if (is_it) found = {axis, *inner};
    reach = reach + ((is_it ? *inner : x.size(axis)) - 1) * beyond_rounds(strides[axis]);
  }
  return reach.evaluate(queries.sizes) < step.evaluate(queries.sizes) ? found : std::nullopt;
}

}  // namespace

bool Queries::lie_along(Tensor x, const QueryAxis& at) const {
  return exact_quotient(x.size(at.axis), count * at.inner).has_value();
}

std::optional<QueryAxis> Queries::axis_of(Tensor x, Tensor base, Tensor known, const QueryAxis& at) const {
  const Index step = step_of(known, base, at);
  const bool is_plain = step != 0 && !may_overlap(base.type(), sizes) && axis_at_step(base, base, step, *this) &&
                        axis_at_step(known, base, step, *this) == at;
  return is_plain ? axis_at_step(x, base, step, *this) : std::nullopt;
}

Shape Queries::sizes_in_strip(Tensor x, const QueryAxis& at, const Index& length) const {
  Shape shortened = x.sizes();
  shortened[at.axis] = shortened[at.axis] / count * length;
  return shortened;
}

TraceValue Queries::in_strip(Tensor x, Tensor base, const QueryAxis& at, const Index& length) const {
  const Index step = step_of(x, base, at);
  const auto shortened = [&](const Index& distance) {
    return distance - rounds_in(distance, step, *this) * step * (count - length);
  };
  TraceValue strip{x.type(), shortened(offset_in(base, x))};
  strip.type.sizes = sizes_in_strip(x, at, length);
  std::ranges::transform(strides_in(base, x), strip.type.strides.begin(), shortened);
  return strip;
}

}  // namespace cupola::passes
