// topk_softmax: each row's k largest logits and their softmax weights, as its kernels see it.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/core/op.h"

namespace kernelserve::topk_softmax {

enum Input : uint8_t { kLogits };
enum Output : uint8_t { kIds, kWeights };

struct Params {
  int64_t rows = 0;
  int64_t experts = 0;
  int64_t k = 0;
  bool renormalize = true;
  DType dtype = DType::kF32;
  DType out_dtype = DType::kF32;
};

Params ParamsOf(const Problem& problem);

// The greater key is chosen first: NaN before all numbers, as in PyTorch, then the greater logit,
// then the lower index. No key has all bits set.
KS_HOST_DEVICE inline uint64_t RankKey(float logit, int64_t expert) {
  const auto bits = std::bit_cast<uint32_t>(logit);
  const uint32_t magnitude = bits & 0x7fffffffU;
  uint32_t order = bits == magnitude ? 0x80000000U + magnitude : 0x80000000U - magnitude;
  if (magnitude > 0x7f800000U) order = 0xff800001U;  // Just above Inf.
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(expert);
}

KS_HOST_DEVICE inline uint32_t ExpertOfKey(uint64_t key) { return ~static_cast<uint32_t>(key); }

}  // namespace kernelserve::topk_softmax
