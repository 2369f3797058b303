#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/ops/fused_linear/composition.h"

namespace kernelserve::fused_linear {
namespace {

const bool kRegistered = RegisterCpuKernel(
    "fused_linear", "rms_norm, gemm and gated_product, one after another.", PlanComposition);

}  // namespace
}  // namespace kernelserve::fused_linear
