// The prefill kernels for f16. Each dtype has a file, so that they compile in parallel.
#include "kernels/lib/sm90/attention/prefill_kernel.cuh"

namespace kernelserve::attention::fmha::prefill {

std::span<const KernelConfig> HalfConfigs() { return AllConfigs<gpu::Half>(); }

}  // namespace kernelserve::attention::fmha::prefill
