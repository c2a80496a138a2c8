#include "kernels/epilogue.h"

#include <set>

namespace cupola {

void bind_products(Writer& out, Body& body, const MatmulKernel& kernel, const std::vector<int>& stores,
                   const ReadProduct& read) {
  for (const ScalarId id : kernel.products_read_by(stores)) {
    const Scalar& scalar = kernel.scalars[id];
    Points points = body.points();
    const std::string name = out.fresh("product");
    const std::string type = vector_type(scalar.dtype, points.lanes);
    const Index feature = body.at_points(scalar.index);
    points.row = feature - body.lane() * points.spacing;
    if (!body.varies(points.row)) {
      const std::string results = read(scalar.number, points);
      out.line("const {} {} = {};", type, name, results);
    } else {
      out.line("{} {} = {{}};", type, name);
      out.open("LANES({}){}", points.lanes, points.count.empty() ? "" : " if (lane < " + points.count + ")");
      const Index own = out.define(out.fresh("feature"), Interval::kLimit, out.text(feature));
      const std::string result = read(scalar.number, {own, 0});
      out.line("set({}, lane, get({}, 0));", name, result);
      out.close();
    }
    body.bind(id, {name, points.lanes});
  }
}

std::vector<ScalarId> loads_that_need_not_wait(const KernelBody& kernel, std::vector<ScalarId> roots,
                                               const std::vector<ScalarId>& known) {
  const auto is_awaited = [&](ScalarId id) {
    return kernel.scalars[id].kind == ScalarKind::Product || kernel.scalars[id].kind == ScalarKind::Reduce;
  };
  std::vector<bool> waits(kernel.scalars.size());
  for (ScalarId id = 0; id < std::ssize(waits); ++id) {
    waits[id] =
        is_awaited(id) || kernel.scalars[id].kind == ScalarKind::Sum ||
        std::ranges::any_of(inputs_of(kernel.scalars[id]), [&](ScalarId input) -> bool { return waits[input]; });
  }
  std::set<ScalarId> seen(known.begin(), known.end());
  std::vector<ScalarId> loads;
  while (!roots.empty()) {
    const ScalarId id = roots.back();
    roots.pop_back();
    if (is_awaited(id) || !seen.insert(id).second) continue;
    const Scalar& scalar = kernel.scalars[id];
    if (scalar.kind == ScalarKind::Load && !waits[id] && !scalar.index.is_uniform()) loads.push_back(id);
    std::ranges::copy(inputs_of(scalar), std::back_inserter(roots));
  }
  std::ranges::sort(loads);
  return loads;
}

std::string results_of_sums(Writer& out, const Product& product, const Points& points, const std::string& sums,
                            const Body* outer) {
  Body body(out, points, outer);
  body.bind(product.sum, {sums, points.lanes});
  return body.vector(product.result);
}

}  // namespace cupola
