// Registers the Hopper prefill kernel.
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/sm90/attention/prefill_launcher.h"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/ops/attention/op.h"

namespace kernelserve::attention::fmha::prefill {
namespace {

Status CheckSupported(const Problem& problem, const Params& p, bool copies_pages) {
  KS_RETURN_IF_ERROR(DeclineOptions(problem));
  KS_RETURN_IF_ERROR(CheckSizes(problem, p));
  if (copies_pages != NeedsPageCopy(p)) {
    return copies_pages ? Decline("it is for paged caches whose head sizes are not multiples of 8")
                        : Decline("it needs head sizes that are multiples of 8 in a paged cache");
  }
  return {};
}

// The copies for other head sizes read dense tensors, and a TokenMap counts a sequence in heads.
bool FollowsStrides(const Problem& problem, const Params& p) {
  const auto has_map = [&](int input, const Strides& strides) {
    return problem.input(input).dim(0) == 1 || strides.outer % strides.head == 0;
  };
  return p.head_dim % kAlignedChannels == 0 && p.value_dim % kAlignedChannels == 0 &&
         ViewsAreWholeRows(problem) && has_map(kQ, p.q_strides) && has_map(kK, p.k_strides) &&
         has_map(kV, p.v_strides);
}

template <bool kCopiesPages>
Result<Plan> PlanPrefill(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckSupported(problem, p, kCopiesPages));
  KS_ASSIGN_OR_RETURN(
      const Launcher launcher,
      Launcher::Make(problem, p, {0, p.q_heads}, SoftmaxConfigs(p.dtype), device, options.config));
  const int64_t workspace_bytes = launcher.workspace_bytes();
  if (kCopiesPages && workspace_bytes > options.workspace_limit) {
    return Decline("its copy of the pages needs ", workspace_bytes, " bytes of workspace");
  }
  const Cost copying = {.bytes = kCopiesPages ? 4.0 * workspace_bytes : 0};
  return Plan{.config = launcher.config(),
              .workspace_bytes = workspace_bytes,
              .estimated_seconds =
                  launcher.EstimateTime(problem, device) + EstimateSeconds(copying, device, 1),
              .launch = launcher,
              .follows_strides = FollowsStrides(problem, p)};
}

const bool kRegistered = gpu::RegisterSm90Kernel(
    "attention",
    "Warp-specialised prefill on Hopper's tensor cores, for f16 and bf16 heads up to 512.",
    PlanPrefill<false>, ConfigNames(BFloat16Configs()));

const bool kUnalignedRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90_unaligned",
    .doc =
        "attention.sm90 on a copy of the visible keys, for paged caches whose head sizes are not "
        "multiples of 8.",
    .backend = gpu::kBackend,
    .arch = sm90::kArch,
    .priority = kTunedPriority,
    .configs = ConfigNames(BFloat16Configs()),
    .plan = PlanPrefill<true>,
});

}  // namespace
}  // namespace kernelserve::attention::fmha::prefill
