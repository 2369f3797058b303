// MXFP8: E4M3 elements, with one E8M0 scale for each block of 32 along the last axis.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/core/arith.h"

namespace kernelserve::mxfp8 {

inline constexpr int kBlock = 32;
inline constexpr uint8_t kNaNScale = 0xff;
inline constexpr uint8_t kNaNElement = 0x7f;

// A stack of [rows,k] matrices, and where their scales lie.
struct Layout {
  int64_t matrices = 1;
  int64_t rows = 0;
  int64_t k = 0;
  bool blocked = false;  // cuBLAS's tiles of 128 x 4 scales, with each matrix padded on its own.

  KS_HOST_DEVICE int64_t blocks() const { return matrices * rows * (k / kBlock); }
  KS_HOST_DEVICE int64_t scale_rows() const { return blocked ? RoundUp(rows, 128) : rows; }
  KS_HOST_DEVICE int64_t scale_columns() const {
    return blocked ? RoundUp(k / kBlock, 4) : k / kBlock;
  }
  KS_HOST_DEVICE int64_t scale_bytes() const { return matrices * scale_rows() * scale_columns(); }

  // A scale's offset is the sum of a part for its row and a part for its column.
  KS_HOST_DEVICE int64_t RowOffset(int64_t matrix, int64_t row) const {
    const int64_t before = matrix * scale_rows();
    if (!blocked) return (before + row) * scale_columns();
    return (before + (row & ~127)) * scale_columns() + (row & 31) * 16 + (row >> 5 & 3) * 4;
  }
  KS_HOST_DEVICE int64_t ColumnOffset(int64_t column) const {
    return blocked ? (column >> 2) * 512 + (column & 3) : column;
  }

  // The scale of the elements from block * kBlock on.
  KS_HOST_DEVICE int64_t ScaleOfBlock(int64_t block) const {
    if (!blocked) return block;
    const int64_t row = block / (k / kBlock);
    return RowOffset(row / rows, row % rows) + ColumnOffset(block % (k / kBlock));
  }
};

// 2^(scale - 127), or NaN.
KS_HOST_DEVICE inline float ScaleValue(uint32_t scale) {
  // The top fraction bit turns the pattern of 0 into 2^-127, and that of Inf into a NaN.
  return std::bit_cast<float>(scale << 23 | (scale == 0 || scale == kNaNScale ? 1U << 22 : 0));
}

// Ordered like the magnitudes of floats, with NaN above Inf.
KS_HOST_DEVICE inline uint32_t MagnitudeBits(float value) {
  return std::bit_cast<uint32_t>(value) & 0x7fffffffU;
}

// The scale of a block, from the MagnitudeBits of its largest value. The largest element is
// 448 = 1.75 * 2^8, so rounding up differs only where the fraction is above 0.75.
KS_HOST_DEVICE inline uint8_t ChooseScale(uint32_t largest, bool round_up) {
  if (largest >= 0x7f800000U) return kNaNScale;
  const auto exponent = static_cast<int>((largest + (round_up ? 0x1fffffU : 0)) >> 23);
  return static_cast<uint8_t>(exponent > 8 ? exponent - 8 : 0);
}

// What a block's values are multiplied by to give its elements; NaN for kNaNScale.
KS_HOST_DEVICE inline float InverseScale(uint8_t scale) {
  return ScaleValue(scale == kNaNScale ? kNaNScale : 254 - scale);
}

// Values run from 2^-136 to nearly 2^136, which passes f32's range at the top only. Times this,
// every one is an exact f32.
inline constexpr float kHeadroom = 0x1p-8F;

}  // namespace kernelserve::mxfp8
