#include "kernels/ops/attention/sinks.h"

#include <algorithm>

#include "kernels/core/registry.h"

namespace kernelserve::attention {

Result<Plan> PlanWithSinks(const Problem& problem, const DeviceInfo& device,
                           const PlanOptions& options,
                           Status (*scale)(const SinkPass&, const LaunchArgs&)) {
  Problem plain = problem;
  plain.inputs[kSinks].reset();
  KS_ASSIGN_OR_RETURN(const Inferred inferred, problem.op->infer(plain));
  const TensorSpec& lse = inferred.outputs[kLse];
  plain.outputs[kLse] = lse;
  const bool keeps_lse = !problem.has_output(kLse);  // At the start of the workspace.
  const int64_t inner_at = keeps_lse ? RoundUp(lse.bytes(), kAlignment) : 0;
  const int64_t limit = std::max<int64_t>(options.workspace_limit - inner_at, 0);
  KS_ASSIGN_OR_RETURN(const PlannedKernel inner,
                      Registry::Global().Select(plain, device, {}, limit));
  const TensorSpec& out = problem.output(kOut);
  const SinkPass shape = {.rows = lse.elements(),
                          .width = out.dim(-1),
                          .heads = lse.dim(-2),
                          .tokens = lse.dim(-1),
                          .heads_first = out.rank() == 4 && problem.GetString("layout") == "bhsd",
                          .dtype = out.dtype,
                          .sink_dtype = problem.input(kSinks).dtype};
  const Cost pass_cost = {.bytes = 4 * static_cast<double>(out.bytes())};
  return Plan{
      .config = inner.kernel->name,
      .workspace_bytes = inner_at + inner.plan.workspace_bytes,
      .estimated_seconds = inner.plan.estimated_seconds + EstimateSeconds(pass_cost, device, 1),
      .launch = [=, attend = inner.plan.launch](const LaunchArgs& args) -> Status {
        LaunchArgs with_lse = args;
        with_lse.workspace = args.workspace_at<void>(inner_at);
        if (keeps_lse) with_lse.outputs[kLse] = args.workspace;
        KS_RETURN_IF_ERROR(attend(with_lse));
        SinkPass pass = shape;
        pass.out = args.outputs[kOut];
        pass.lse = static_cast<const float*>(with_lse.outputs[kLse]);
        pass.sinks = args.inputs[kSinks];
        return scale(pass, args);
      },
      .follows_strides = inner.plan.follows_strides};
}

}  // namespace kernelserve::attention
