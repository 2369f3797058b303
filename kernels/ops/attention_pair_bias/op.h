// AlphaFold 3's attention on the single representation, and the projection of the pairs that biases
// it. docs/operators/pairformer.md has the contract.
#pragma once

#include <cstdint>

#include "kernels/lib/pairformer/schema.h"

namespace kernelserve::attention_pair_bias {

// gated_attention ends with kQBias, and has the bias itself in the place of its weight.
using enum pairformer::AttentionInput;
enum Input : uint8_t { kQBias = kAttentionInputs, kZ, kPairNormWeight, kPairNormBias };

enum BiasInput : uint8_t { kBiasZ, kBiasNormWeight, kBiasNormBias, kBiasProjWeight };

// Of pair_bias. Kernels see no size of 0.
struct BiasParams : pairformer::Options {
  int64_t batch = 0;  // 1 for a z of rank 3.
  int64_t n = 0;
  int64_t channels = 0;
  int64_t heads = 0;
  bool transposed = false;
  DType out_dtype = DType::kF32;
};

BiasParams BiasParamsOf(const Problem& problem);

}  // namespace kernelserve::attention_pair_bias
