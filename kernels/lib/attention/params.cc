// From a problem's shapes and attributes to the kernels' Params.
#include "kernels/lib/attention/params.h"

#include <algorithm>
#include <cmath>

#include "kernels/lib/attention/bias.h"

namespace kernelserve::attention {
namespace {

struct Axes {
  int64_t outer;
  int64_t tokens;
  int64_t heads;
  bool packed;
  bool heads_first;

  Strides StridesFor(int64_t dim) const {
    const int64_t whole = packed ? 0 : tokens * heads * dim;
    if (heads_first) return {.outer = whole, .token = dim, .head = tokens * dim};
    return {.outer = whole, .token = heads * dim, .head = dim};
  }
};

Axes AxesOf(const Problem& problem, int input) {
  const TensorSpec& spec = problem.input(input);
  if (spec.rank() == 3) return {1, spec.dim(0), spec.dim(1), true, false};
  if (problem.GetString("layout") == "bhsd") {
    return {spec.dim(0), spec.dim(2), spec.dim(1), false, true};
  }
  return {spec.dim(0), spec.dim(1), spec.dim(2), false, false};
}

// An axis of size 1 keeps its dense stride, since a view's may be anything there.
Strides StridesOf(const Problem& problem, int input, const Axes& axes, int64_t dim) {
  Strides strides = axes.StridesFor(dim);
  const auto view = problem.strides.find(input);
  if (view == problem.strides.end()) return strides;
  const std::span given = std::span(view->second).last(3);
  if (axes.outer > 1) strides.outer = view->second[0];
  if (axes.tokens > 1) strides.token = given[axes.heads_first ? 1 : 0];
  if (axes.heads > 1) strides.head = given[axes.heads_first ? 0 : 1];
  return strides;
}

IndexArray IndexArrayOf(const Problem& problem, int input) {
  if (!problem.has_input(input)) return {};
  return {.present = true, .wide = problem.input(input).dtype == DType::kI64};
}

void SetSizes(const Problem& problem, Params& p) {
  const Axes q = AxesOf(problem, kQ);
  const Axes k = AxesOf(problem, kK);
  p.batch = p.packed_q() ? problem.input(kCuSeqlensQ).dim(0) - 1 : q.outer;
  p.kv_batch = p.packed_k() ? problem.input(kCuSeqlensK).dim(0) - 1 : k.outer;
  p.q_heads = q.heads;
  p.kv_heads = k.heads;
  p.group = k.heads == 0 ? 1 : std::max<int64_t>(q.heads / k.heads, 1);
  p.head_dim = static_cast<int>(problem.input(kQ).dim(-1));
  const bool latent = !problem.has_input(kV);  // The values are the first of each key.
  p.value_dim = static_cast<int>(latent ? problem.GetInt("value_dim") : problem.input(kV).dim(-1));
  p.q_tokens = p.max_queries = q.tokens;
  p.kv_tokens = p.max_keys = k.tokens;
  if (p.paged()) {
    p.kv_batch = problem.input(kBlockTable).dim(0);
    p.pages = k.outer;
    p.max_pages = problem.input(kBlockTable).dim(1);
    // A table may name one page many times, so this product is not bounded by any tensor's size.
    const int64_t useful_pages =
        std::min(p.max_pages, kMaxElements / std::max<int64_t>(k.tokens, 1));
    p.max_keys = p.pages == 0 ? 0 : useful_pages * k.tokens;
  }
  p.q_strides = StridesOf(problem, kQ, q, p.head_dim);
  p.out_strides = q.StridesFor(p.value_dim);
  p.k_strides = StridesOf(problem, kK, k, p.head_dim);
  p.v_strides = latent ? p.k_strides : StridesOf(problem, kV, k, p.value_dim);
  p.lse_strides = {.outer = q.packed ? 0 : q.heads * q.tokens, .token = 1, .head = q.tokens};
}

// Where lengths come from an input's values, the attributes bound them, and so do the sizes of the
// mask and the bias.
void BoundLengths(const Problem& problem, Params& p) {
  const auto bound = [&](int64_t& length, const char* attr, int axis) {
    if (problem.has_attr(attr)) length = std::min(length, problem.GetInt(attr));
    for (const int input : {int{kMask}, BiasInput(problem)}) {
      if (input < 0 || !problem.has_input(input) || problem.input(input).rank() < -axis) continue;
      const int64_t size = problem.input(input).dim(axis);
      if (size != 1) length = std::min(length, size);
    }
  };
  if (p.packed_q()) bound(p.max_queries, "max_seqlen_q", -2);
  if (p.packed_k() || p.kv_lens.present) bound(p.max_keys, "max_seqlen_k", -1);
}

Mask MaskOf(const Problem& problem, int input) {
  if (!problem.has_input(input)) return {};
  const TensorSpec& spec = problem.input(input);
  const auto stride = [&](int axis) -> int64_t {
    if (spec.rank() < -axis || spec.dim(axis) == 1) return 0;
    return Product(std::span(spec.shape).last(-axis - 1));
  };
  return {.present = true,
          .additive = IsFloat(spec.dtype),
          .dtype = spec.dtype,
          .batch_stride = stride(-4),
          .head_stride = stride(-3),
          .query_stride = stride(-2),
          .key_stride = stride(-1)};
}

void SetScoring(const Problem& problem, Params& p) {
  const auto window = [&](const char* attr) {
    const int64_t size = problem.GetInt(attr);
    return size < 0 ? kUnbounded : std::min(size, kUnbounded);
  };
  p.scale = static_cast<float>(problem.has_attr("scale") ? problem.GetFloat("scale")
                                                         : 1 / std::sqrt(std::max(p.head_dim, 1)));
  p.softcap = static_cast<float>(problem.GetFloat("softcap"));
  p.window_left = window("window_left");
  p.window_right = problem.GetBool("causal") ? 0 : window("window_right");
  p.bottom_right = problem.GetString("causal_align") == "bottom_right";
}

}  // namespace

Params ParamsOf(const Problem& problem) {
  Params p;
  p.dtype = problem.input(kQ).dtype;
  p.mask = MaskOf(problem, kMask);
  p.kv_lens = IndexArrayOf(problem, kKvLens);
  p.cu_seqlens_q = IndexArrayOf(problem, kCuSeqlensQ);
  p.cu_seqlens_k = IndexArrayOf(problem, kCuSeqlensK);
  p.block_table = IndexArrayOf(problem, kBlockTable);
  p.kv_index = IndexArrayOf(problem, kKvIndex);
  SetSizes(problem, p);
  BoundLengths(problem, p);
  SetScoring(problem, p);
  return p;
}

int BiasInput(const Problem& problem) {
  const int input = problem.op->InputIndex("bias");
  return input >= 0 && problem.has_input(input) ? input : -1;
}

Bias BiasOf(const Problem& problem, const Params& p) {
  const int input = BiasInput(problem);
  if (input < 0) return {};
  const Mask elements = MaskOf(problem, input);
  if (elements.batch_stride == 0 || p.batch == 0) return {elements};
  return {elements, p.batch / problem.input(input).dim(0)};
}

Params Bind(Params params, const LaunchArgs& args) {
  params.q = args.inputs[kQ];
  params.k = args.inputs[kK];
  params.v = args.inputs[args.inputs[kV] != nullptr ? kV : kK];
  params.mask.data = args.inputs[kMask];
  params.kv_lens.data = args.inputs[kKvLens];
  params.cu_seqlens_q.data = args.inputs[kCuSeqlensQ];
  params.cu_seqlens_k.data = args.inputs[kCuSeqlensK];
  params.block_table.data = args.inputs[kBlockTable];
  params.kv_index.data = args.inputs[kKvIndex];
  params.out = args.outputs[kOut];
  params.lse = static_cast<float*>(args.outputs[kLse]);
  params.error = args.error;
  return params;
}

}  // namespace kernelserve::attention
