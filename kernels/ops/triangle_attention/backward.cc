#include "kernels/ops/triangle_attention/backward.h"

#include <utility>

#include "kernels/lib/backward/attention.h"
#include "kernels/lib/backward/schema.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention {
namespace {

using backward::Tensor;

void Backward(backward::Sequence& s) {
  const Params p = ParamsOf(s.problem());
  GatedAttentionBackward(s, {.batch = p.batch,
                             .rows = p.n,
                             .tokens = p.n,
                             .transposed = p.ending,
                             .transposed_bias = p.transposed_bias});
}

void CoreBackward(backward::Sequence& s) {
  if (s.problem().input(kCoreQ).elements() == 0) {
    for (const int output : {kCoreK, kCoreV, kCoreBias}) s.Zero(s.Output(output));
    return;
  }
  const backward::Attention given = CoreRows(s, 0, 0);
  Tensor bias = given.bias;
  if (bias.tensor.dtype != DType::kF32) bias = s.Staged(bias, DType::kF32);
  const Tensor d_bias = s.Buffer(DType::kF32, bias.lines);
  s.Zero(d_bias);
  s.InSlices(CoreParamsOf(s.problem()).rows, [&](int64_t first, int64_t count) {
    backward::Attention slice = CoreRows(s, first, count);
    slice.bias = bias;
    slice.d_bias = d_bias;
    AttentionBackward(s, slice);
  });
  s.Copy(given.d_bias, d_bias);
}

constexpr const char* kDoc = "Batched GEMMs around a softmax, in slices of rows.";
const bool kRegistered =
    backward::RegisterSequence({"triangle_attention_backward", kDoc, Backward, true}) &&
    backward::RegisterSequence({"triangle_attention_core_backward", kDoc, CoreBackward, true});

}  // namespace

// Each output is the gradient of the input with its number.
backward::Attention CoreRows(const backward::Sequence& s, int64_t first, int64_t count) {
  const CoreParams p = CoreParamsOf(s.problem());
  const auto rows_first = [&](const Tensor& whole, int64_t heads, int64_t tokens) {
    Tensor view = whole.As({{p.batch, p.rows, heads, tokens}, whole.width()});
    std::swap(view.strides[0], view.strides[1]);
    std::swap(view.lines.sizes[0], view.lines.sizes[1]);
    return view.Slice(0, first, count);
  };
  const auto queries = [&](const Tensor& whole) { return rows_first(whole, p.heads, p.queries); };
  const auto keys = [&](const Tensor& whole) { return rows_first(whole, p.heads, p.keys); };
  const backward::Lines scores = {{1, p.batch, p.heads, p.queries}, p.keys};
  return {.q = queries(s.Input(kCoreQ)),
          .k = keys(s.Input(kCoreK)),
          .v = keys(s.Input(kCoreV)),
          .d_out = queries(s.Input(backward::DOutOf(s.problem()))),
          .out = {},
          .dq = queries(s.Output(kCoreQ)),
          .dk = keys(s.Output(kCoreK)),
          .dv = keys(s.Output(kCoreV)),
          .bias = s.Input(kCoreBias).As(scores),
          .d_bias = s.Output(kCoreBias).As(scores),
          .mask = rows_first(s.Input(kCoreMask), 1, 1),
          .scale = p.scale,
          .unmask_empty = false,
          .additive_mask = false};
}

}  // namespace kernelserve::triangle_attention
