// Pads large matmuls whose rows are not a multiple of 16 bytes, for which cuBLAS has only its slow, old kernels.
#include <algorithm>
#include <array>

#include "backend/lowering/attention/attention.h"
#include "backend/passes/passes.h"
#include "backend/passes/toolkit/rewriter.h"
#include "ir/trace/builtins.h"

namespace cupola::passes {
namespace {

constexpr int64_t kMultiple = 8;
// For each element that is copied. A slow product loses about a hundredth of the time that a copy takes.
constexpr double kFewestProductsPerCopy = 200;
// Below this, the launches of the copies count.
constexpr double kFewestProducts = 0x1p31;

struct Matmul {
  std::optional<Tensor> bias;
  Tensor left;
  Tensor right;
  Tensor result;
};

// What is added to each size of an [m, k] by [k, n] product.
struct Gaps {
  Index m;
  Index k;
  Index n;
};

std::optional<Matmul> half_matmul_on_gpu(const Uses& uses, const TraceCall& call) {
  const bool has_bias = call.call.op == "aten::addmm";
  const int rank = call.call.op == "aten::bmm" ? 3 : 2;
  if (!has_bias && rank == 2 && call.call.op != "aten::mm" && call.call.op != "aten::mm.dtype") return std::nullopt;
  const std::optional<Tensor> bias = has_bias ? uses.argument(call, 0) : std::nullopt;
  const std::optional<Tensor> left = uses.argument(call, has_bias ? 1 : 0);
  const std::optional<Tensor> right = uses.argument(call, has_bias ? 2 : 1);
  const std::optional<Tensor> result = uses.result(call);
  const auto fits = [](const std::optional<Tensor>& x, int axes) {
    return x && x->rank() == axes && x->place().is_cuda() && is_half(x->dtype());
  };
  if (!fits(left, rank) || !fits(right, rank) || !result) return std::nullopt;
  if (has_bias && !(fits(bias, 1) && bias->size(0) == result->size(1))) return std::nullopt;
  return Matmul{bias, *left, *right, *result};
}

bool is_transposed(Tensor matrix) {
  return matrix.stride(matrix.rank() - 2) == 1 && matrix.stride(matrix.rank() - 1) != 1;
}

// A padded copy reads that, and is slow if it must also transpose it.
Tensor before_copies(const Uses& uses, Tensor matrix) {
  const TraceCall* copy = uses.producer(matrix);
  const bool copies = copy && (copy->call.op == "aten::clone" || copy->call.op == builtins::kStrip);
  const std::optional<Tensor> source = copies ? uses.argument(*copy, 0) : std::nullopt;
  const bool is_alike =
      source && source->rank() > 1 && source->size(-2) == matrix.size(-2) && source->size(-1) == matrix.size(-1);
  return is_alike ? before_copies(uses, *source) : matrix;
}

Gaps gaps_of(const Matmul& matmul) {
  // Only an axis that is innermost in some matrix needs it. N is so in the result.
  const auto gap = [](const Index& size, bool is_innermost) { return is_innermost ? -size % kMultiple : 0; };
  return {gap(matmul.left.size(-2), is_transposed(matmul.left)),
          gap(matmul.left.size(-1), !is_transposed(matmul.left) || is_transposed(matmul.right)),
          gap(matmul.right.size(-1), true)};
}

// A kernel of Cupola's reads and writes any layout.
bool takes_any_layout(const TraceCall* call) {
  static const std::vector<std::string> lowered = lowered_operators();
  if (!call || call->call.op.find("mm") != std::string::npos) return false;
  return lowering::is_attention(call->call) || std::ranges::count(lowered, call->call.op) > 0;
}

// A large matrix that a kernel writes or reads is padded there for nothing, as attention's scores are. That pays at the
// planned sizes. A copy must pay at every size that the graph may see, so a size that may be small rules it out.
bool pays(const Uses& uses, const Matmul& matmul, const Gaps& gaps, Sizes planned) {
  const auto saves_more_than = [&](const std::array<bool, 3>& is_copied, const auto& value_of) {
    const auto size = [&](Tensor x, int axis) {
      return static_cast<double>(std::max<int64_t>(value_of(x.size(axis)), 0));
    };
    const double batch = matmul.result.rank() == 3 ? size(matmul.result, 0) : 1;
    const auto [m, k, n] = std::array{size(matmul.left, -2), size(matmul.left, -1), size(matmul.right, -1)};
    const double copies = (is_copied[0] ? m * k : 0) + (is_copied[1] ? k * n : 0) + (is_copied[2] ? m * n : 0);
    return m * k * n >= kFewestProductsPerCopy * copies && batch * m * k * n >= kFewestProducts;
  };
  std::array changes = {gaps.m != 0 || gaps.k != 0, gaps.k != 0 || gaps.n != 0, gaps.m != 0 || gaps.n != 0};
  if (changes == std::array{false, false, false}) return false;
  const bool is_static = gaps.m.constant() && gaps.k.constant() && gaps.n.constant();
  if (is_static && saves_more_than(changes, [](const Index& size) { return size.range().low; })) return true;
  const auto is_free = [&](Tensor operand) {
    const auto is_product = [](const TraceCall* reader) { return reader->call.op.ends_with("mm"); };
    return takes_any_layout(uses.producer(operand)) && !uses.is_output(operand) &&
           std::ranges::all_of(uses.readers(operand), is_product);
  };
  const std::array copied = {changes[0] && !is_free(matmul.left), changes[1] && !is_free(matmul.right),
                             changes[2] && (uses.is_output(matmul.result) ||
                                            !std::ranges::all_of(uses.readers(matmul.result), takes_any_layout))};
  return copied != changes && saves_more_than(copied, [&](const Index& size) { return size.evaluate(planned); });
}

class Padder {
 public:
  explicit Padder(Sizes planned) : planned_(planned) {}

  void operator()(Rewriter& r, const TraceCall& call) {
    if (call.has_effects) padded_.clear();
    const std::optional<Matmul> matmul = half_matmul_on_gpu(r, call);
    if (!matmul) return;
    const Gaps gaps = gaps_of(*matmul);
    if (!pays(r, *matmul, gaps, planned_.empty() ? r.hints() : planned_)) return;
    std::vector<Argument> arguments = call.call.arguments;
    auto next = arguments.begin();
    if (matmul->bias) *next++ = pad(r, *matmul->bias, {gaps.n});
    *next++ = pad_matrix(r, matmul->left, gaps.m, gaps.k);
    *next++ = pad_matrix(r, matmul->right, gaps.k, gaps.n);
    const Tensor old = matmul->result;
    const Tensor product = r.emit(call.call.op, arguments, dense_type(old, with_gaps(old.sizes(), {gaps.m, gaps.n})));
    r.replace(old, r.view({product, old.sizes(), product.strides()}));
  }

 private:
  struct Padded {
    View source;
    Tensor copy;
  };

  // They are for the last axes.
  static Shape with_gaps(Shape sizes, const Shape& gaps) {
    std::transform(gaps.rbegin(), gaps.rend(), sizes.rbegin(), sizes.rbegin(), [](const Index& gap, const Index& size) {
      return gap == 0 ? size : ceil_div(size, kMultiple) * kMultiple;
    });
    return sizes;
  }

  Tensor pad_matrix(Rewriter& r, Tensor matrix, const Index& rows, const Index& columns) {
    const bool may_turn = (matrix.size(-2) + rows) % kMultiple == 0;
    if ((rows == 0 && columns == 0) ||
        !(is_transposed(matrix) || (may_turn && is_transposed(before_copies(r, matrix)))))
      return pad(r, matrix, {rows, columns});
    return r.view(transposed(pad(r, transposed(matrix), {columns, rows})));
  }

  Tensor pad(Rewriter& r, const View& source, const Shape& gaps) {
    if (std::ranges::count(gaps, 0) == std::ssize(gaps)) return r.view(source);
    const Shape sizes = with_gaps(source.sizes, gaps);
    Shape widths;
    for (int axis = -1; axis >= -std::ssize(gaps); --axis)
      widths.insert(widths.end(), {0, (sizes.end()[axis] - source.sizes.end()[axis]).as_size()});
    const auto known = std::ranges::find_if(padded_, [&](const Padded& x) {
      return r.base(x.source.tensor) == r.base(source.tensor) && x.source.sizes == source.sizes &&
             x.source.strides == source.strides &&
             x.source.tensor.value->storage_offset == source.tensor.value->storage_offset && x.copy.sizes() == sizes;
    });
    if (known != padded_.end()) return known->copy;
    const Tensor copy =
        r.emit("aten::constant_pad_nd", {r.view(source), list_of(widths)}, dense_type(source.tensor, sizes));
    padded_.push_back({source, copy});
    return copy;
  }

  Sizes planned_;
  std::vector<Padded> padded_;  // A gradient feeds two matmuls.
};

}  // namespace

Trace pad_matmuls(Trace trace, const PassContext& context) { return rewrite(std::move(trace), Padder(context.sizes)); }

}  // namespace cupola::passes
