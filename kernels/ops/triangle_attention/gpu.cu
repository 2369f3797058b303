#include "kernels/ops/triangle_attention/composition.h"

namespace kernelserve::triangle_attention {
namespace {

const bool kRegistered = pairformer::RegisterOnGpu(
    "triangle_attention", "pair_bias, gemm and triangle_attention_core, in slices.", Compose);
const bool kCoreRegistered = pairformer::RegisterOnGpu(
    "triangle_attention_core", "attention, with the mask as one more channel.", ComposeCore);

}  // namespace
}  // namespace kernelserve::triangle_attention
