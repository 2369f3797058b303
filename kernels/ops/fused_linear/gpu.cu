#include "kernels/backends/gpu/runtime.h"
#include "kernels/core/registry.h"
#include "kernels/ops/fused_linear/composition.h"

namespace kernelserve::fused_linear {
namespace {

const bool kRegistered = RegisterKernel({
    .op = "fused_linear",
    .name = "fused_linear.portable",
    .doc = "The device's best kernels for rms_norm, gemm and gated_product, one after another.",
    .backend = gpu::kBackend,
    .plan = PlanComposition,
});

}  // namespace
}  // namespace kernelserve::fused_linear
