#include "kernels/ops/triangle_attention/block.h"
#include "kernels/ops/triangle_attention/composition.h"

namespace kernelserve::triangle_attention {
namespace {

const bool kRegistered = pairformer::RegisterOnCpu(
    "triangle_attention", "pair_bias, gemm and triangle_attention_core, in slices.", Compose);
const bool kCoreRegistered = pairformer::RegisterOnCpu(
    "triangle_attention_core", "attention, with the mask as one more channel.", ComposeCore);
const bool kBlockKernelRegistered =
    pairformer::RegisterOnCpu("triangle_attention_block", "One part after another.", ComposeBlock);

}  // namespace
}  // namespace kernelserve::triangle_attention
