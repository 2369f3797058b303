#include "kernels/harness/run_call.h"

#include "kernels/core/names.h"
#include "kernels/core/registry.h"
#include "kernels/harness/guarded_runner.h"
#include "kernels/harness/sampling.h"

namespace kernelserve {

Result<CallResults> RunCall(Device& device, const HostCall& call, std::string_view kernel,
                            int64_t workspace_limit) {
  KS_ASSIGN_OR_RETURN(
      const PlannedKernel planned,
      Registry::Global().Select(call.problem, device.info(), kernel, workspace_limit));
  KS_ASSIGN_OR_RETURN(const auto runner, GuardedRunner::Create(device));
  KS_RETURN_IF_ERROR(runner->Load(call));
  KS_ASSIGN_OR_RETURN(const RunReport report, runner->Run(planned.plan, 2));
  if (!report.faults.empty()) return Internal(planned.kernel->name, ": ", JoinNames(report.faults));
  KS_RETURN_IF_ERROR(report.reported);

  CallResults done = {.kernel = planned.kernel->name};
  int index = 0;
  for (const ResultDef& result : ResultsOf(call.problem)) {
    HostTensor tensor(result.spec);
    KS_RETURN_IF_ERROR(
        runner->FetchRows(index++, SampleRows(result.spec, kMaxElements), tensor.data()));
    done.results.emplace(result.name, std::move(tensor));
  }
  return done;
}

}  // namespace kernelserve
