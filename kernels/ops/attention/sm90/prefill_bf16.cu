// The prefill kernels for bf16. Each dtype has a file, so that they compile in parallel.
#include "kernels/ops/attention/sm90/prefill_kernel.cuh"

namespace kernelserve::attention::prefill {

std::span<const Variant> BFloat16Variants() { return AllVariants<gpu::BFloat16>(); }

}  // namespace kernelserve::attention::prefill
