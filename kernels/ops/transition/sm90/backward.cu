// transition_backward on Hopper, 128 inner features at a time.
#include "kernels/lib/backward/sm90/pair_layers.h"
#include "kernels/lib/backward/sm90/registration.h"
#include "kernels/ops/transition/op.h"

namespace kernelserve::transition {
namespace {

void FusedBackward(backward::Sequence& s) {
  using backward::Tensor;
  using backward::hopper::kWidth;
  enum : uint8_t { kUp, kGate, kDown };
  constexpr int64_t kMostInner = 2048;  // Each 128 more round the gradient of x once more.
  const Params p = ParamsOf(s.problem());
  s.Fail(backward::hopper::CheckPairLayers(s.problem()));
  if (p.inner % kWidth != 0 || p.inner == 0 || p.inner > kMostInner) {
    s.Fail(Decline("it needs F to be a multiple of 128, up to 2,048"));
  }
  if (!s.ok()) return;

  backward::hopper::PairLayers layers(
      s, {.columns = p.rows},
      {{{kUpWeight}, kNormWeight}, {{kGateWeight}, kNormWeight}, {{kDownWeight}}});
  // The inner activations take the place of their gradient.
  const Tensor inner = s.Matrix(DType::kBF16, p.rows, p.inner);
  s.Gemm(inner, layers.d_update(), layers.Weights(kDown).AsMatrix(kWidth, p.inner));
  for (int64_t first = 0; first < p.inner; first += kWidth) {
    const Tensor part = inner.Columns(first, kWidth);
    layers.Backward({backward::hopper::Between::kSwiglu, part, part}, {kUp, first}, {kGate, first},
                    first + kWidth == p.inner);
  }
  s.Gemm(GradientOf(s, kDownWeight).AsMatrix(kWidth, p.inner), layers.d_update(), inner,
         {.trans_a = true});
  layers.NormGradients();
}

const bool kBackwardRegistered = backward::hopper::RegisterFused(
    "transition_backward", "Fused passes between two GEMMs, for 128 channels in bf16.",
    FusedBackward);

}  // namespace
}  // namespace kernelserve::transition
