// The prefill kernels for f16. Each dtype has a file, so that they compile in parallel.
#include "kernels/ops/attention/sm90/prefill_kernel.cuh"

namespace kernelserve::attention::prefill {

std::span<const Variant> HalfVariants() { return AllVariants<gpu::Half>(); }

}  // namespace kernelserve::attention::prefill
