// triangle_attention_backward on Hopper. The ending node's pairs are transposed as x is read and as
// dx is written.
#include <cmath>
#include <utility>

#include "kernels/lib/backward/sm90/attention.h"
#include "kernels/lib/backward/sm90/pair_layers.h"
#include "kernels/lib/backward/sm90/registration.h"
#include "kernels/ops/triangle_attention/backward.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention {
namespace {

void FusedBackward(backward::Sequence& s) {
  using backward::Tensor;
  using backward::hopper::kWidth;
  enum : uint8_t { kQ, kK, kV, kGate, kBias, kToOut };
  const Params p = ParamsOf(s.problem());
  s.Fail(backward::hopper::CheckPairLayers(s.problem()));
  if (p.heads * p.head_size != kWidth || (p.head_size != 16 && p.head_size != 32)) {
    s.Fail(Decline("it needs 4 heads of 32, or 8 of 16"));
  }
  if (!s.ok()) return;

  const auto layer = [](int weight) { return backward::hopper::Layer{{weight}, kNormWeight}; };
  backward::hopper::PairLayers layers(s, {p.batch, p.n, p.n, p.n, p.n, p.ending},
                                      {layer(kQWeight),
                                       layer(kKWeight),
                                       layer(kVWeight),
                                       layer(kGateWeight),
                                       layer(kBiasWeight),
                                       {{kToOutWeight}}});
  const int64_t plane = p.n * p.n;
  const int64_t pairs = p.batch * plane;
  const auto matrix = [&](int64_t width) { return s.Matrix(DType::kBF16, pairs, width); };
  const Tensor projected = matrix(4 * kWidth);  // The gradients of all but q take their places.
  const Tensor dq = matrix(kWidth);
  const Tensor d_gated = matrix(kWidth);
  const Tensor gated = matrix(kWidth);
  const Tensor bias = s.Matrix(DType::kBF16, p.heads, pairs);  // And then its gradient.
  // A GEMM adds a bias much faster if that has the dtype of its result.
  s.Gemm(projected, layers.standard(), layers.Weights(kQ, 4),
         {.trans_b = true, .bias = s.Staged(layers.Biases(kQ, 4), DType::kBF16)});
  // Its folded bias is the same for all keys, and so changes nothing.
  s.Gemm(bias, layers.Weights(kBias), layers.standard(), {.trans_b = true});
  s.Gemm(d_gated, layers.d_update(), layers.Weights(kToOut));

  const auto part = [&](int index) { return projected.Columns(int64_t{index} * kWidth, kWidth); };
  const auto by_head = [&](const Tensor& tensor) -> Tensor {
    const int64_t token = tensor.strides[3];
    return {{tensor.tensor, {p.n * token, plane * token, p.head_size, token}, tensor.first},
            {{p.n, p.batch, p.heads, p.n}, p.head_size}};
  };
  Tensor biases = {{bias.tensor, {0, plane, pairs, p.n}, bias.first},
                   {{1, p.batch, p.heads, p.n}, p.n}};
  if (p.transposed_bias != p.ending) std::swap(biases.strides[3], biases.along);
  Tensor mask = {{s.Input(kMask).tensor, {p.n, plane}}, {{p.n, p.batch, 1, 1}, p.n}};
  if (p.ending) std::swap(mask.strides[0], mask.along);
  backward::hopper::Attend(s,
                           {.q = by_head(part(kQ)),
                            .k = by_head(part(kK)),
                            .v = by_head(part(kV)),
                            .d_out = by_head(d_gated),
                            .out = by_head(gated),
                            .dq = by_head(dq),
                            .dk = by_head(part(kK)),
                            .dv = by_head(part(kV)),
                            .bias = biases,
                            .d_bias = biases,
                            .mask = mask,
                            .scale = static_cast<float>(1 / std::sqrt(p.head_size)),
                            .unmask_empty = false,
                            .additive_mask = true},
                           {.gate_logits = by_head(part(kGate)), .accumulate = false});

  s.Gemm(GradientOf(s, kToOutWeight).AsMatrix(kWidth, kWidth), layers.d_update(), gated,
         {.trans_a = true});
  layers.ExtraWeightGradient(kBias, bias);
  constexpr auto kNothing = backward::hopper::Between::kNothing;
  layers.Backward({kNothing, dq, part(kGate), layers.Weights(kBias), bias}, {kQ}, {kGate}, false);
  layers.Backward({kNothing, part(kK), part(kV), layers.Weights(kBias)}, {kK}, {kV}, true);
  layers.NormGradients();
}

void WholeCoreBackward(backward::Sequence& s) {
  if (s.problem().input(kCoreQ).elements() == 0) return s.Fail(Decline("it needs a query"));
  backward::hopper::Attend(s, CoreRows(s, 0, CoreParamsOf(s.problem()).rows),
                           {.accumulate = false});
}

const bool kCoreBackwardRegistered = backward::hopper::RegisterFused(
    "triangle_attention_core_backward",
    "A pass that owns queries and one that owns keys, for bf16 heads up to 32.", WholeCoreBackward);

const bool kBackwardRegistered = backward::hopper::RegisterFused(
    "triangle_attention_backward",
    "Hopper's two passes of attention between fused passes, for 128 channels in bf16.",
    FusedBackward);

}  // namespace
}  // namespace kernelserve::triangle_attention
