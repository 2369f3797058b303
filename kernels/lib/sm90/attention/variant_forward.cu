// The forward passes of HSTU and GDPA, on the main loop of attention's Hopper kernel.
#include <array>
#include <vector>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/sm90/attention/pointwise.cuh"
#include "kernels/lib/sm90/attention/prefill_kernel.cuh"
#include "kernels/lib/sm90/attention/prefill_launcher.h"

namespace kernelserve::attention::fmha::prefill {
namespace {

// One shape for each width, so their rates are never compared.
template <typename T>
std::span<const KernelConfig> PointwiseConfigs() {
  static const std::array configs = {
      ConfigOf<T, PointwiseScores, 64, 64, 2, 128, 4, true>(1),
      ConfigOf<T, PointwiseScores, 128, 128, 2, 128, 3, true>(1),
      ConfigOf<T, PointwiseScores, 256, 256, 2, 80, 2, false>(1),
  };
  return configs;
}

Result<prefill::Launcher> PlanPointwiseHeads(const Problem& as_attention, const VariantParams& p,
                                             const DeviceInfo& device) {
  const auto configs = p.base.dtype == DType::kF16 ? PointwiseConfigs<gpu::Half>()
                                                   : PointwiseConfigs<gpu::BFloat16>();
  Params base = p.base;
  if (p.hstu_mask) base.window_right = 0;  // Only for the schedule: its tasks are as uneven.
  return prefill::Launcher::Make(as_attention, base, {p.softmax_heads, base.q_heads}, configs,
                                 device, "");
}

Result<Plan> PlanForward(const Variant& call, const DeviceInfo& device,
                         const PlanOptions& options) {
  const VariantParams& p = call.params;
  const Problem& as_attention = call.as_attention();
  KS_RETURN_IF_ERROR(CheckSizes(as_attention, p.base));
  std::vector<prefill::Launcher> launchers;
  if (p.softmax_heads > 0) {
    KS_ASSIGN_OR_RETURN(launchers.emplace_back(), PlanSoftmaxHeads(call, device));
  }
  if (p.softmax_heads < p.base.q_heads) {
    KS_ASSIGN_OR_RETURN(launchers.emplace_back(), PlanPointwiseHeads(as_attention, p, device));
  }
  Plan plan;
  for (const prefill::Launcher& launcher : launchers) {
    plan.workspace_bytes = std::max(plan.workspace_bytes, launcher.workspace_bytes());
    plan.estimated_seconds += launcher.EstimateTime(as_attention, device);
  }
  if (plan.workspace_bytes > options.workspace_limit) {
    return Decline("it needs ", plan.workspace_bytes, " bytes of workspace");
  }
  plan.launch = [call, launchers](const LaunchArgs& args) -> Status {
    const VariantParams bound = call.Bind(args);
    LaunchArgs forward = call.AttentionArgs(args);
    forward.outputs[kOut] = args.outputs[0];
    for (const prefill::Launcher& launcher : launchers) {
      KS_RETURN_IF_ERROR(launcher(forward, bound.num_targets, PointwiseOf(bound)));
    }
    return LaunchTargetCheck(bound, args.stream);
  };
  return plan;
}

const bool kVariantsRegistered = std::ranges::all_of(Variants(), [](const VariantOp& op) {
  constexpr const char* kDoc =
      "attention.sm90's main loop with another score function, for f16 and bf16 heads up to 256.";
  return op.backward || !op.on_hopper || gpu::RegisterSm90Kernel(op.name, kDoc, op.On(PlanForward));
});

}  // namespace
}  // namespace kernelserve::attention::fmha::prefill
