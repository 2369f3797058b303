// The prefill kernels for bf16. Each dtype has a file, so that they compile in parallel.
#include "kernels/lib/sm90/attention/prefill_kernel.cuh"

namespace kernelserve::attention::fmha::prefill {

std::span<const KernelConfig> BFloat16Configs() { return AllConfigs<gpu::BFloat16>(); }

}  // namespace kernelserve::attention::fmha::prefill
