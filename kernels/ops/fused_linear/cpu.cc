#include "kernels/core/registry.h"
#include "kernels/ops/fused_linear/composition.h"

namespace kernelserve::fused_linear {
namespace {

const bool kRegistered = RegisterKernel({
    .op = "fused_linear",
    .name = "fused_linear.cpu",
    .doc = "rms_norm, gemm and gated_product, one after another.",
    .plan = PlanComposition,
});

}  // namespace
}  // namespace kernelserve::fused_linear
