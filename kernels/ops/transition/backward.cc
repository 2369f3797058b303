#include "kernels/lib/backward/layers.h"
#include "kernels/lib/backward/schema.h"
#include "kernels/ops/transition/op.h"

namespace kernelserve::transition {
namespace {

using backward::Tensor;

void Backward(backward::Sequence& s) {
  if (!StartSublayer(s)) return;
  const Params p = ParamsOf(s.problem());
  const backward::LayerNorm norm(s, kNormWeight);
  const backward::Linear gate_up(s, p.product, {{kGateWeight}, {kUpWeight}});
  const backward::Linear down(s, p.product, {{kDownWeight}});
  s.InSlices(p.rows, [&](int64_t first, int64_t count) {
    const Tensor x = s.Input(kX).Rows(first, count);
    const Tensor d_out = s.Input(backward::DOutOf(s.problem())).Rows(first, count);
    const Tensor normal = norm.Forward(x, p.product);
    const Tensor projected = gate_up.Forward(normal);

    const Tensor d_update = s.Buffer(p.product, x.lines);
    s.Run(x.lines, pairformer::Combine{.lines = x.lines,
                                       .out = d_update,
                                       .value = d_out,
                                       .factor = {s.Input(kMask).tensor, {0, 0, 0, 1}, first, 0}});
    const Tensor d_inner = down.InputGradient(d_update, p.product);
    const Tensor inner = s.Buffer(p.product, d_inner.lines);
    const Tensor d_projected = s.Buffer(p.product, projected.lines);
    s.Run(inner.lines, backward::GateBackward{.lines = inner.lines,
                                              .d_gated = d_inner,
                                              .value = projected.Columns(p.inner, p.inner),
                                              .logits = projected,
                                              .gated = inner,
                                              .d_value = d_projected.Columns(p.inner, p.inner),
                                              .d_logits = d_projected,
                                              .silu = true});
    down.AddWeightGradients(inner, d_update);
    gate_up.AddWeightGradients(normal, d_projected);
    norm.Backward(x, gate_up.InputGradient(d_projected, DType::kF32),
                  s.Output(backward::kDx).Rows(first, count), p.residual ? d_out : Tensor());
  });
}

const bool kRegistered = backward::RegisterSequence(
    {"transition_backward", "Five GEMMs, with a gate and a norm, in slices of rows.", Backward});

}  // namespace
}  // namespace kernelserve::transition
