#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/pairformer/gpu_lanes.cuh"

namespace kernelserve::pairformer {
namespace {

template <bool kPdl>
Status RunOnGpu(const LaunchArgs& args, const Step& any) {
  return LaunchStep(any, kPdl, args.stream);
}

}  // namespace

Status LaunchStep(const Step& any, bool pdl, Stream* stream) {
  return std::visit([&](const auto& step) { return LaunchLines(step, pdl, stream); }, any);
}

bool RegisterOnGpu(const std::string& op, const char* doc, Composition plan) {
  return gpu::RegisterPortableKernel(
      op, doc,
      [plan](const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
        return plan(gpu::SupportsPdl(device) ? RunOnGpu<true> : RunOnGpu<false>, problem, device,
                    options);
      });
}

}  // namespace kernelserve::pairformer
