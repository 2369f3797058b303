// The transition of AlphaFold 3: LayerNorm and a SwiGLU feed-forward layer.
// docs/operators/pairformer.md has the contract.
#pragma once

#include <cstdint>

#include "kernels/lib/pairformer/schema.h"

namespace kernelserve::transition {

// Every weight has a floating dtype of its own.
enum Input : uint8_t { kX, kMask, kNormWeight, kNormBias, kGateWeight, kUpWeight, kDownWeight };

// Kernels see no size of 0.
struct Params : pairformer::Options {
  int64_t rows = 0;
  int64_t channels = 0;
  int64_t inner = 0;
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::transition
