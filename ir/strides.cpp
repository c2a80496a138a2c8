#include "ir/strides.h"

#include <algorithm>

namespace cupola {

Index stride_unless_empty(const Index& stride, const Shape& sizes) {
  Index sum = stride.offset();
  for (const Term& term : stride.terms()) {
    Index product = term.coefficient;
    for (const AtomPtr& atom : term.factors) {
      const Index factor = Index::of(atom);
      const auto is_its_floor = [&](const Index& size) { return max(size, 1) == factor; };
      const auto size = atom->kind == AtomKind::Max ? std::ranges::find_if(sizes, is_its_floor) : sizes.end();
      product = product * (size == sizes.end() ? factor : *size);
    }
    sum = sum + product;
  }
  return sum;
}

}  // namespace cupola
