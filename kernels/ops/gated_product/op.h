// gated_product: out = activation(gate) * up, as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/lib/gate.h"

namespace kernelserve::gated_product {

enum Input : uint8_t { kX, kUp };

// out is [rows,n]. Two separate inputs count as one long row.
struct Params {
  int64_t rows = 0;
  int64_t n = 0;
  int64_t up_offset = 0;  // From a gate's index to its partner's.
  Input up = kX;          // The input that holds the partner.
  DType dtype = DType::kF32;
  Gate gate = Gate::kSilu;

  KS_HOST_DEVICE int64_t GateIndex(int64_t row, int64_t column) const {
    return 2 * row * n + column;
  }
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::gated_product
