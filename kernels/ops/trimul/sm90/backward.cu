// trimul_backward on Hopper. N is padded to a multiple of 8, so that the planes suit TMA.
#include "kernels/lib/backward/sm90/pair_layers.h"
#include "kernels/lib/backward/sm90/registration.h"
#include "kernels/ops/trimul/backward.h"
#include "kernels/ops/trimul/op.h"

namespace kernelserve::trimul {
namespace {

void FusedBackward(backward::Sequence& s) {
  using backward::Tensor;
  using enum backward::hopper::Between;
  enum : uint8_t { kLeft, kLeftGate, kRight, kRightGate, kOutGate, kToOut };
  const Params p = ParamsOf(s.problem());
  s.Fail(backward::hopper::CheckPairLayers(s.problem()));
  if (p.h != p.d || !p.gate_after) s.Fail(Decline("it needs H = D, and gate=after_projection"));
  if (!s.ok()) return;

  const int64_t n = RoundUp(p.n, 8);
  const auto layer = [](int weight, int norm = kNormWeight) {
    return backward::hopper::Layer{{weight, weight + 1}, norm};
  };
  backward::hopper::PairLayers layers(
      s, {p.batch, p.n, p.n, n, n},
      {layer(kLeftProjWeight), layer(kLeftGateWeight), layer(kRightProjWeight),
       layer(kRightGateWeight), layer(kOutGateWeight), layer(kToOutWeight, kToOutNormWeight)});
  const auto planes = [&] { return s.Buffer(DType::kBF16, {{1, p.h, p.batch, n}, n}); };
  const auto flat = [&](const Tensor& tensor) { return tensor.AsMatrix(p.h, p.batch * n * n); };
  const Tensor a = planes();
  const Tensor b = planes();
  const Tensor t = planes();
  const Tensor da = planes();
  layers.Project(kLeft, {flat(a), flat(b)});
  s.Gemm(t, a, b, {.trans_a = p.incoming, .trans_b = !p.incoming});
  layers.Backward({kOutputGate, layers.d_update(), flat(t)}, {kToOut}, {kOutGate}, false);
  ContractionBackward(s, p.incoming, a, b, t, da);
  layers.Backward({kPlanes, flat(b)}, {kRight}, {kRightGate}, false);
  layers.Backward({kPlanes, flat(da)}, {kLeft}, {kLeftGate}, true);
  layers.NormGradients();
}

const bool kBackwardRegistered = backward::hopper::RegisterFused(
    "trimul_backward", "Three batched GEMMs between fused passes, for 128 channels in bf16.",
    FusedBackward);

}  // namespace
}  // namespace kernelserve::trimul
