#include "kernels/lib/sm90/attention/variant_kernels.h"
#include "kernels/ops/attention_backward/op.h"

namespace kernelserve::attention_backward {
namespace {

const bool kHopperRegistered =
    attention::hopper::RegisterBackwardKernel("attention_backward", VariantOf);

}  // namespace
}  // namespace kernelserve::attention_backward
