#include <algorithm>

#include "kernels/lib/backward/sm90/attention.h"
#include "kernels/lib/backward/sm90/norm.h"
#include "kernels/lib/backward/sm90/pair_layers.h"
#include "kernels/lib/backward/sm90/registration.h"
#include "kernels/lib/gpu/registration.cuh"

namespace kernelserve::backward::hopper {
namespace {

// f32 heads go to GEMMs. Any others that Attend declines are left to another kernel.
Runner RunnerFor(const Problem& problem) {
  Runner runner = {.run = RunOnGpu, .norm = NormGradients, .pair_bias = PairBiasBackward};
  const bool is_exact = problem.has_attr("precision") ? problem.GetString("precision") == "exact"
                                                      : problem.input(0).dtype == DType::kF32;
  if (!is_exact) runner.flash = [](Sequence& s, const Attention& a) { Attend(s, a, {}); };
  return runner;
}

// Each operator's portable sequence, with what Hopper has for its parts.
const bool kComposedRegistered = std::ranges::all_of(SequenceOps(), [](const SequenceOp& op) {
  return RegisterKernel(
      {.op = op.name,
       .name = op.name + ".sm90_composed",
       .doc = "The portable sequence, with Hopper's kernels for norms, attention and a pair bias.",
       .backend = gpu::kBackend,
       .arch = "sm_90",
       .priority = kTunedPriority - 1,
       .plan = [](const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
         return Sequence::MakePlan(BodyOf(problem), RunnerFor(problem), problem, device, options);
       }});
});

Result<Plan> PlanWithin(Sequence::Body body, const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(Plan plan, Sequence::MakePlan(body, {RunOnGpu}, problem, device, options));
  if (plan.workspace_bytes <= options.workspace_limit) return plan;
  return Decline("it needs ", plan.workspace_bytes, " bytes of workspace");
}

}  // namespace

bool RegisterFused(const std::string& op, const char* doc, Sequence::Body body) {
  return gpu::RegisterSm90Kernel(op, doc, std::bind_front(PlanWithin, body));
}

}  // namespace kernelserve::backward::hopper
