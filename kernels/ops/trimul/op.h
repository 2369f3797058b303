// The triangle multiplicative update of AlphaFold's pair stack. docs/operators/trimul.md has the
// contract.
#pragma once

#include <cstdint>

#include "kernels/core/op.h"

namespace kernelserve::trimul {

// Each bias follows its weight. Every weight and bias has a floating dtype of its own.
enum Input : uint8_t {
  kX,
  kMask,
  kNormWeight,
  kNormBias,
  kLeftProjWeight,
  kLeftProjBias,
  kRightProjWeight,
  kRightProjBias,
  kLeftGateWeight,
  kLeftGateBias,
  kRightGateWeight,
  kRightGateBias,
  kOutGateWeight,
  kOutGateBias,
  kToOutNormWeight,
  kToOutNormBias,
  kToOutWeight,
  kToOutBias,
  kInputCount,
};

enum Output : uint8_t { kOut };

// Kernels see batch, n and d of at least 1, since the output is empty otherwise; h may be 0.
struct Params {
  int64_t batch = 0;  // 1 for an x of rank 3.
  int64_t n = 0;
  int64_t d = 0;
  int64_t h = 0;
  bool incoming = false;
  bool gate_after = false;  // The output gate is D wide and follows to_out.
  bool residual = false;
  bool exact = false;  // No 16-bit intermediates.
  float eps = 0;
  DType dtype = DType::kF32;  // Of x.
  DType out_dtype = DType::kF32;
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::trimul
