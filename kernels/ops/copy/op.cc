#include "kernels/core/registry.h"
#include "kernels/ops/copy/plan.h"

namespace kernelserve::copy {
namespace {

Result<Inferred> Infer(const Problem& problem) { return Inferred{.outputs = {problem.input(0)}}; }

Result<Plan> PlanCopy(const Problem& problem, const DeviceInfo& device,
                      const PlanOptions& /*options*/) {
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 1),
              .launch = [bytes = problem.input(0).bytes()](const LaunchArgs& args) {
                return args.stream->CopyOnDevice(args.outputs[0], args.inputs[0], bytes);
              }};
}

using enum DType;

const bool kRegistered = RegisterOp({
    .name = "copy",
    .doc = "out = x, bit for bit. It moves tensors between requests, regions and the store.",
    .inputs = {{"x", {kF32, kF16, kBF16, kE4M3, kE8M0, kI32, kI64, kU8, kBool}, "Any shape."}},
    .outputs = {{"out", "The dtype and shape of x."}},
    .infer = Infer,
});
const bool kKernelsRegistered = RegisterCopyKernels("copy");

}  // namespace

bool RegisterCopyKernels(const std::string& op) noexcept {
  for (const Backend backend : {Backend::kCpu, Backend::kCuda, Backend::kHip}) {
    RegisterKernel({.op = op,
                    .name = op + (backend == Backend::kCpu ? ".cpu" : ".portable"),
                    .doc = "The device's own copy.",
                    .backend = backend,
                    .plan = PlanCopy});
  }
  return true;
}

}  // namespace kernelserve::copy
