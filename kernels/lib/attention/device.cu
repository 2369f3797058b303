// The small launches that check index inputs.
#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/attention/visibility.h"

namespace kernelserve::attention {
namespace {

__global__ void CheckAndPadKernel(const Params p, const Results results) {
  CheckAndPad(p, results);
}

__global__ void CheckTargetsKernel(const VariantParams p) {
  ErrorWord found;
  CheckTargets(p, {gpu::GlobalThread(), gpu::GridThreads()}, found);
  if (found.code != 0) gpu::ReportError(p.base.error, found.code, found.position, found.value);
}

}  // namespace

Status LaunchCheckAndPad(const Params& p, const Results& results, Stream* stream) {
  if (!p.has_indices()) return {};
  return gpu::Launch(CheckAndPadKernel, gpu::StridingGrid(CheckAndPadThreads(p)), stream, p,
                     results);
}

Status LaunchTargetCheck(const VariantParams& p, Stream* stream) {
  if (!p.num_targets.present) return {};
  const int64_t threads = std::min(p.base.batch, kMaxCheckThreads);
  return gpu::Launch(CheckTargetsKernel, gpu::StridingGrid(threads), stream, p);
}

}  // namespace kernelserve::attention
