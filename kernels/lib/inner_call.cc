#include "kernels/lib/inner_call.h"

#include <algorithm>

namespace kernelserve {

Result<InnerCall> InnerCall::Make(std::string_view op, const NamedSpecs& inputs, const Attrs& attrs,
                                  const DeviceInfo& device, int64_t workspace_limit) {
  const Registry& registry = Registry::Global();
  KS_ASSIGN_OR_RETURN(const OpDef* def, registry.FindOp(op));
  KS_ASSIGN_OR_RETURN(const Problem problem, MakeProblem(*def, inputs, attrs));
  KS_ASSIGN_OR_RETURN(PlannedKernel planned,
                      registry.Select(problem, device, {}, std::max<int64_t>(workspace_limit, 0)));
  return InnerCall(std::move(planned));
}

int64_t InnerCall::workspace_bytes() const {
  const std::optional<Packing>& packing = planned_.plan.packing;
  return packed_at() + (packing ? packing->bytes : 0);
}

Status InnerCall::Launch(const LaunchArgs& outer, const std::array<void*, kMaxInputs>& inputs,
                         void* out, int64_t workspace_at) const {
  const LaunchArgs args = {.stream = outer.stream,
                           .inputs = inputs,
                           .outputs = {out},
                           .workspace = outer.workspace_at<void>(workspace_at),
                           .packed = outer.workspace_at<void>(workspace_at + packed_at()),
                           .error = outer.error};
  const std::optional<Packing>& packing = planned_.plan.packing;
  if (packing) KS_RETURN_IF_ERROR(packing->pack(args));
  return planned_.plan.launch(args);
}

}  // namespace kernelserve
