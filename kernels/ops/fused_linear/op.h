// fused_linear: out = residual + gate(rms_norm(x)·weightᵀ + bias), as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/core/op.h"
#include "kernels/lib/gate.h"

namespace kernelserve::fused_linear {

enum Input : uint8_t { kX, kWeight, kBias, kNormWeight, kResidual };

// Plain data, which device code can take by value. x is [rows,k], and out and residual [rows,n].
struct Params {
  int64_t rows = 0;
  int64_t n = 0;
  int64_t k = 0;
  DType dtype = DType::kF32;  // Of every input.
  DType out_dtype = DType::kF32;
  Gate gate = Gate::kNone;
  float eps = 0;
  bool has_bias = false;
  bool has_norm = false;
  bool has_residual = false;

  KS_HOST_DEVICE bool gated() const { return gate != Gate::kNone; }
  // With a gate, column j of out comes from row j, the gate's, and row n + j.
  KS_HOST_DEVICE int64_t weight_rows() const { return gated() ? 2 * n : n; }
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::fused_linear
