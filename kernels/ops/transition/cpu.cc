#include "kernels/ops/transition/composition.h"

namespace kernelserve::transition {
namespace {

const bool kRegistered =
    pairformer::RegisterOnCpu("transition", "fused_linear and gemm, in slices.", Compose);

}  // namespace
}  // namespace kernelserve::transition
