// The forward passes of HSTU and GDPA, on the main loop of attention's Hopper kernel.
#include <array>
#include <vector>

#include "kernels/core/registry.h"
#include "kernels/ops/attention/sm90/prefill_kernel.cuh"
#include "kernels/ops/attention_relatives/sm90/planning.h"
#include "kernels/ops/attention_relatives/sm90/pointwise.cuh"

namespace kernelserve::relatives {
namespace {

// One shape for each width, so their rates are never compared.
template <typename T>
std::span<const prefill::Variant> PointwiseVariants() {
  static const std::array variants = {
      prefill::VariantOf<T, PointwiseScores, 64, 64, 2, 128, 4, true>(1),
      prefill::VariantOf<T, PointwiseScores, 128, 128, 2, 128, 3, true>(1),
      prefill::VariantOf<T, PointwiseScores, 256, 256, 2, 80, 2, false>(1),
  };
  return variants;
}

Result<prefill::Launcher> PlanPointwiseHeads(const Problem& as_attention, const Params& p,
                                             const DeviceInfo& device) {
  const auto variants = p.base.dtype == DType::kF16 ? PointwiseVariants<gpu::Half>()
                                                    : PointwiseVariants<gpu::BFloat16>();
  attention::Params base = p.base;
  if (p.hstu_rule) base.window_right = 0;  // Only for the schedule: its tasks are as uneven.
  return prefill::Launcher::Make(as_attention, base, {p.softmax_heads, base.q_heads}, variants,
                                 device, "");
}

Result<Plan> PlanForward(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  const Schedule schedule(problem);
  const Params& p = schedule.params();
  KS_ASSIGN_OR_RETURN(const Problem as_attention, AsAttention(problem));
  KS_RETURN_IF_ERROR(prefill::CheckSizes(as_attention, p.base));
  std::vector<prefill::Launcher> launchers;
  if (p.softmax_heads > 0) {
    KS_ASSIGN_OR_RETURN(launchers.emplace_back(), PlanSoftmaxHeads(as_attention, p, device));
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
  plan.launch = [schedule, launchers](const LaunchArgs& args) -> Status {
    const Params bound = schedule.Bind(args);
    LaunchArgs forward = schedule.AttentionArgs(args);
    forward.outputs[attention::kOut] = args.outputs[0];
    for (const prefill::Launcher& launcher : launchers) {
      KS_RETURN_IF_ERROR(launcher(forward, bound.num_targets, PointwiseOf(bound)));
    }
    return LaunchTargetCheck(bound, args.stream);
  };
  return plan;
}

bool RegisterForward(const std::string& op) {
  return RegisterKernel({
      .op = op,
      .name = op + ".sm90",
      .doc = "attention.sm90's main loop with another score function, for f16 and bf16 heads up "
             "to 256.",
      .backend = gpu::kBackend,
      .arch = sm90::kArch,
      .priority = kTunedPriority,
      .plan = PlanForward,
  });
}

const bool kForwardRegistered =
    RegisterForward("hstu_attn") && RegisterForward("hstu_cross_attn") && RegisterForward("gdpa");

}  // namespace
}  // namespace kernelserve::relatives
