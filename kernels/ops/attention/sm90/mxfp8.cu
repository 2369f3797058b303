// attention.sm90_mxfp8: precision=mxfp8 as two passes of the prefill kernel over rounded operands.
// Which way a probability rounds depends on its row's sum, so the first pass finds the sums.
#include <array>

#include "kernels/core/registry.h"
#include "kernels/lib/sm90/attention/prefill_kernel.cuh"
#include "kernels/lib/sm90/attention/prefill_launcher.h"
#include "kernels/ops/attention/mxfp8/operands.cuh"
#include "kernels/ops/attention/sm90/mxfp8_scores.cuh"

namespace kernelserve::attention::fmha::prefill {
namespace {

Result<Plan> PlanInMxfp8(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  using T = gpu::BFloat16;
  // The exponentials limit the first pass, so narrower heads would gain little from a shape.
  static const std::array kSumming = {ConfigOf<T, SoftmaxStatistics, 128, 0, 4, 128, 4, false>(1)};
  static const std::array kRounding = {ConfigOf<T, RoundedSoftmax, 64, 64, 2, 128, 4, true>(1),
                                       ConfigOf<T, RoundedSoftmax, 128, 128, 2, 128, 3, true>(1)};
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(in_mxfp8::DeclineAllButMxfp8(problem));
  KS_RETURN_IF_ERROR(CheckSizes(problem, p));
  const auto fits = [](int dim) { return dim % kAlignedChannels == 0 && dim <= 128; };
  if (p.dtype != DType::kBF16 || !fits(p.head_dim) || !fits(p.value_dim)) {
    return Decline("it needs bf16 input, with D and Dv that are multiples of 8 up to 128");
  }
  KS_ASSIGN_OR_RETURN(const auto operands, in_mxfp8::RoundedOperands::Make(p));
  KS_ASSIGN_OR_RETURN(const Launcher summing,
                      Launcher::Make(problem, p, {0, p.q_heads}, kSumming, device, ""));
  KS_ASSIGN_OR_RETURN(const Launcher rounding,
                      Launcher::Make(problem, p, {0, p.q_heads}, kRounding, device, ""));
  BufferLayout workspace;
  workspace.Add(operands.bytes());
  const int64_t statistics_at = workspace.Add(p.total_queries() * p.q_heads * sizeof(float2));
  const int64_t passes_at =
      workspace.Add(std::max(summing.workspace_bytes(), rounding.workspace_bytes()));
  if (workspace.bytes() > options.workspace_limit) {
    return Decline("its rounded operands need ", workspace.bytes(), " bytes of workspace");
  }
  const Cost copying = {.bytes = 3 * static_cast<double>(operands.bytes())};
  return Plan{.config = rounding.config(),
              .workspace_bytes = workspace.bytes(),
              .estimated_seconds =
                  2 * rounding.EstimateTime(problem, device) + EstimateSeconds(copying, device, 1),
              .launch = [=](const LaunchArgs& args) -> Status {
                const Params bound = Bind(p, args);
                // The passes check the index inputs, but do not see those that the copies resolve.
                if (p.paged() || p.kv_index.present) {
                  KS_RETURN_IF_ERROR(LaunchCheckAndPad(bound, {}, args.stream));
                }
                KS_ASSIGN_OR_RETURN(const Params rounded, operands.Launch(bound, args));
                auto* statistics = args.workspace_at<float2>(statistics_at);
                LaunchArgs pass = args;
                pass.workspace = args.workspace_at<void>(passes_at);
                KS_RETURN_IF_ERROR(summing.LaunchOn(rounded, statistics, pass));
                return rounding.LaunchOn(rounded, statistics, pass);
              }};
}

const bool kMxfp8Registered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90_mxfp8",
    .doc = "precision=mxfp8 in two passes of attention.sm90, for bf16 heads up to 128.",
    .backend = gpu::kBackend,
    .arch = sm90::kArch,
    .priority = kTunedPriority,
    .plan = PlanInMxfp8,
});

}  // namespace
}  // namespace kernelserve::attention::fmha::prefill
