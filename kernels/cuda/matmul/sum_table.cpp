#include "kernels/cuda/matmul/sum_table.h"

namespace cupola::cuda {
namespace {

constexpr int kVector = TableLayout::kVector;
constexpr int kMostStepsLoadedEarly = 4;  // Twice that with registers to spare.
constexpr size_t kMostEarlyLoads = 4;

}  // namespace

SumTable::SumTable(Writer& out, const MatmulKernel& kernel, const Section& section, const TableLayout& layout,
                   bool runs_epilogue)
    : out_(out),
      kernel_(kernel),
      section_(section),
      layout_(layout),
      early_loads_(runs_epilogue && steps() <= kMostStepsLoadedEarly * (layout.has_spare_registers ? 2 : 1)
                       ? loads_of_epilogue()
                       : std::vector<ScalarId>()),
      held_(early_loads_.empty() ? 1 : steps(), kVector) {
  held_.declare(out_, early_loads_);
}

int SumTable::steps() const { return static_cast<int>(ceil_div(layout_.tokens * width() / kVector, finishers())); }

std::vector<ScalarId> SumTable::loads_of_epilogue() const {
  std::vector<ScalarId> roots;
  for (const int store : section_.stores)
    std::ranges::copy(inputs_of(kernel_.stores[store]), std::back_inserter(roots));
  for (const int product : section_.products) roots.push_back(kernel_.products[product].result);
  std::vector<ScalarId> loads = loads_that_need_not_wait(kernel_, std::move(roots));
  loads.resize(std::min(loads.size(), kMostEarlyLoads));
  return loads;
}

// A loop over the thread's vectors of the results.
void SumTable::each_result(const std::function<void(Body&)>& work) {
  const int vectors = width() / kVector;
  const Index features = out_.with_multiples(section_.features);
  if (early_loads_.empty()) {
    out_.line("UNROLL(1)");
    out_.open("for (int step = 0; step * {} < tokens * {}; ++step)", finishers(), vectors);
  } else {
    out_.open("STEPS({})", steps());
  }
  // Each block of a cluster has its share, however few they are.
  out_.line("const int spot = ((step * {0} + thread_index()) / {1} * {2} + slice % {2}) * {1} + thread_index() % {1};",
            layout_.threads, kWarp, layout_.cluster);
  out_.line("const idx token = first_token + spot / {};", vectors);
  const Index feature = kVector * out_.define("at", ceil_div(features, kVector),
                                              fmt::format("first_feature / {} + spot % {}", kVector, vectors));
  out_.line("if (spot >= tokens * {} || at * {} >= {}) continue;", vectors, kVector, out_.text(features));
  Body body(out_, {feature, 0, Points::Along::Rows, kVector, count_within(out_, features, feature, kVector)});
  work(body);
  out_.close();
}

void SumTable::load_early() {
  held_.sweep(
      out_, [&](const auto& work) { each_result(work); }, early_loads_);
}

std::string SumTable::sums_at(int product, const Points& points) {
  const auto position = std::ranges::find(section_.products, product) - section_.products.begin();
  const std::string name = out_.fresh("total");
  out_.line("const auto {} = total_of_slices<{}, {}, {}, {}>(table, (token - first_token) * {} + {} - first_feature);",
            name, points.lanes, layout_.cluster, layout_.tables, layout_.size(), layout_.pitch(),
            out_.text(points.row + position * width()));
  return name;
}

void SumTable::finish(const std::function<void(Body&)>& work) {
  out_.line("{}", layout_.cluster > 1 ? "sync_cluster();" : "sync_block();");
  held_.sweep(
      out_, [&](const auto& each) { each_result(each); }, {}, work);
  if (layout_.cluster == 1) return;
  // No block may leave while another still reads its shared memory.
  out_.line("cluster_arrive();");
  out_.line("cluster_wait();");
}

void SumTable::finish() {
  finish([&](Body& body) {
    print_epilogue(out_, kernel_, section_, body, [&](int product, const Points& at) { return sums_at(product, at); });
  });
}

void print_epilogue(Writer& out, const MatmulKernel& kernel, const Section& section, Body& body,
                    const ReadProduct& sums) {
  bind_products(out, body, kernel, section.stores, [&](int product, const Points& at) {
    const bool is_own = at.lanes == body.points().lanes && at.row == body.points().row;
    return results_of_sums(out, kernel.products[product], at, sums(product, at), is_own ? &body : nullptr);
  });
  body.store(section.stores);
}

}  // namespace cupola::cuda
