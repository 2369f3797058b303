#include "kernels/core/registry.h"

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
    .rows = RowRule{{"x"}},
});

// It needs no device code, so every back end's kernel is here.
bool RegisterFor(Backend backend, const char* name) noexcept {
  return RegisterKernel({.op = "copy",
                         .name = name,
                         .doc = "The device's own copy.",
                         .backend = backend,
                         .plan = PlanCopy});
}

const bool kOnCpu = RegisterFor(Backend::kCpu, "copy.cpu");
const bool kOnCuda = RegisterFor(Backend::kCuda, "copy.portable");
const bool kOnHip = RegisterFor(Backend::kHip, "copy.portable");
const bool kOnEmulator = RegisterFor(Backend::kEmulator, "copy.portable");

}  // namespace
}  // namespace kernelserve::copy
