#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/fused_linear/composition.h"

namespace kernelserve::fused_linear {
namespace {

const bool kRegistered = gpu::RegisterPortableKernel(
    "fused_linear",
    "The device's best kernels for rms_norm, gemm and gated_product, one after another.",
    PlanComposition);

}  // namespace
}  // namespace kernelserve::fused_linear
