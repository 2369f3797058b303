// moe: a whole layer of gated experts, as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/core/op.h"

namespace kernelserve::moe {

enum Input : uint8_t { kX, kGateUp, kDown, kIds, kWeights, kGateUpScale, kDownScale };

// ErrorWord::code. The position is a flat index into ids, and the value what stood there.
inline constexpr uint32_t kBadId = 1;

// The id of a choice that adds nothing, such as padding or another shard's expert.
inline constexpr int64_t kNoExpert = -1;

struct Params {
  int64_t tokens = 0;
  int64_t choices = 0;  // Experts for each token.
  int64_t experts = 0;
  int64_t hidden = 0;
  int64_t inner = 0;
  DType dtype = DType::kF32;
  DType id_dtype = DType::kI32;
  DType weight_dtype = DType::kF32;

  // A pair is one token with one of its experts: an element of ids.
  KS_HOST_DEVICE int64_t pairs() const { return tokens * choices; }
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::moe
