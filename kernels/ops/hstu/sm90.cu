#include "kernels/lib/sm90/attention/variant_kernels.h"
#include "kernels/ops/hstu/op.h"

namespace kernelserve::hstu {
namespace {

const bool kHopperRegistered =
    attention::hopper::RegisterForwardKernel("hstu_attn", VariantOf) &&
    attention::hopper::RegisterBackwardKernel("hstu_attn_backward", VariantOf) &&
    attention::hopper::RegisterForwardKernel("hstu_cross_attn", VariantOf) &&
    attention::hopper::RegisterBackwardKernel("hstu_cross_attn_backward", VariantOf);

}  // namespace
}  // namespace kernelserve::hstu
