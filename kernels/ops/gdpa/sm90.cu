#include "kernels/lib/sm90/attention/variant_kernels.h"
#include "kernels/ops/gdpa/op.h"

namespace kernelserve::gdpa {
namespace {

const bool kHopperRegistered = attention::hopper::RegisterForwardKernel("gdpa", VariantOf);

}  // namespace
}  // namespace kernelserve::gdpa
