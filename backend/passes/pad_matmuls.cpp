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
constexpr int64_t kFewestProductsPerCopy = 200;
// Below this, the launches of the copies count.
constexpr int64_t kFewestProducts = int64_t{1} << 31;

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
  const auto gap = [&](const Index& size, bool is_innermost) {
    return is_innermost && (size.constant() || matmul.result.rank() == 3) ? -size % kMultiple : 0;
  };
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

// Of the left operand, the right one and the result.
using Copied = std::array<bool, 3>;

// Padding pays if neither is negative.
std::array<Index, 2> margins_of(const Index& batch, const Index& m, const Index& k, const Index& n,
                                const Copied& copied) {
  const Index copies = (copied[0] ? m * k : 0) + (copied[1] ? k * n : 0) + (copied[2] ? m * n : 0);
  return {batch * m * k * n - kFewestProducts, m * k * n - kFewestProductsPerCopy * copies};
}

// At every size that the graph may see, so a size that may be small rules it out.
bool pays_with_copies(const Matmul& matmul, const Copied& changed) {
  const auto least = [](Tensor x, int axis) { return std::max<int64_t>(x.size(axis).range().low, 0); };
  const auto margins = margins_of(matmul.result.rank() == 3 ? least(matmul.result, 0) : 1, least(matmul.left, -2),
                                  least(matmul.left, -1), least(matmul.right, -1), changed);
  return std::ranges::all_of(margins, is_nonnegative);
}

// Such are attention's scores. A matrix that kernels write or read is padded there for nothing.
bool pays_in_a_batch(const Uses& uses, const Matmul& matmul, const Copied& changed, const PassContext& context) {
  const auto is_free = [&](Tensor operand) {
    const auto is_product = [](const TraceCall* reader) { return reader->call.op.ends_with("mm"); };
    return takes_any_layout(uses.producer(operand)) && !uses.is_output(operand) &&
           std::ranges::all_of(uses.readers(operand), is_product);
  };
  const bool is_read_freely =
      !uses.is_output(matmul.result) && std::ranges::all_of(uses.readers(matmul.result), takes_any_layout);
  const Copied copied = {changed[0] && !is_free(matmul.left), changed[1] && !is_free(matmul.right),
                         changed[2] && !is_read_freely};
  if (matmul.result.rank() != 3 || copied == changed) return false;
  const auto holds = [&](const Index& margin) {
    if (margin.constant()) return margin.offset() >= 0;
    if (!context.assume || !is_known_at_entry(uses.trace(), margin)) return false;
    const bool is_enough = margin.evaluate(context.sizes.empty() ? uses.trace().hints : context.sizes) >= 0;
    context.assume(is_enough ? margin : -1 - margin);
    return is_enough;
  };
  return std::ranges::all_of(
      margins_of(matmul.left.size(0), matmul.left.size(1), matmul.left.size(2), matmul.right.size(2), copied), holds);
}

bool pays(const Uses& uses, const Matmul& matmul, const Gaps& gaps, const PassContext& context) {
  const Copied changed = {gaps.m != 0 || gaps.k != 0, gaps.k != 0 || gaps.n != 0, gaps.m != 0 || gaps.n != 0};
  const bool is_static = gaps.m.constant() && gaps.k.constant() && gaps.n.constant();
  return changed != Copied{} &&
         ((is_static && pays_with_copies(matmul, changed)) || pays_in_a_batch(uses, matmul, changed, context));
}

class Padder {
 public:
  explicit Padder(const PassContext& context) : context_(context) {}

  void operator()(Rewriter& r, const TraceCall& call) {
    if (call.has_effects) padded_.clear();
    const std::optional<Matmul> matmul = half_matmul_on_gpu(r, call);
    if (!matmul) return;
    const Gaps gaps = gaps_of(*matmul);
    if (!pays(r, *matmul, gaps, context_)) return;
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

  const PassContext& context_;
  std::vector<Padded> padded_;  // A gradient feeds two matmuls.
};

}  // namespace

Trace pad_matmuls(Trace trace, const PassContext& context) { return rewrite(std::move(trace), Padder(context)); }

}  // namespace cupola::passes
