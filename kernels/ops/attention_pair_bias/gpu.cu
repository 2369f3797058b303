#include "kernels/ops/attention_pair_bias/composition.h"

namespace kernelserve::attention_pair_bias {
namespace {

const bool kRegistered = pairformer::RegisterOnGpu(
    "attention_pair_bias", "pair_bias, gemm and triangle_attention_core.", Compose);
const bool kGatedRegistered =
    pairformer::RegisterOnGpu("gated_attention", "gemm and triangle_attention_core.", Compose);
const bool kBiasRegistered =
    pairformer::RegisterOnGpu("pair_bias", "A norm and gemm, in slices.", ComposeBias);

}  // namespace
}  // namespace kernelserve::attention_pair_bias
