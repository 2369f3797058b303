// Quantised weights as checkpoints publish them, for host and device code.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/arith.h"

namespace kernelserve::quantized {

enum class Format : uint8_t {
  kFp8,    // E4M3, with an f32 scale for each 128 x 128 values.
  kMxfp4,  // E2M1, low nibble first, with an E8M0 scale for each 32 values of a row.
};

inline constexpr int kFp8Block = 128;
inline constexpr int kMxfp4Block = 32;

// A stack of [rows,k] matrices.
struct Weights {
  Format format;
  int64_t rows;
  int64_t k;
  const uint8_t* values;
  const void* scales;

  KS_HOST_DEVICE const uint8_t* Row(int64_t matrix, int64_t row) const {
    return values + (matrix * rows + row) * (format == Format::kFp8 ? k : k / 2);
  }

  // The index of a row's first scale.
  KS_HOST_DEVICE int64_t FirstScale(int64_t matrix, int64_t row) const {
    if (format == Format::kMxfp4) return (matrix * rows + row) * (k / kMxfp4Block);
    return (matrix * CeilDiv(rows, kFp8Block) + row / kFp8Block) * (k / kFp8Block);
  }
};

// The scale of 128 activations, which takes their largest magnitude to E4M3's.
KS_HOST_DEVICE inline float ActivationScale(float largest) { return fmaxf(largest, 1e-30F) / 448; }

}  // namespace kernelserve::quantized
