// Tiles in shared memory under the 128-byte swizzle.
//
// A tile is rows of 128 bytes, starting at a multiple of 1024. Within a row the eight 16-byte
// chunks are permuted by the row's low bits, so that eight rows of one column hit all banks.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"

namespace kernelserve::sm90 {

inline constexpr int kRowBytes = 128;

KS_HOST_DEVICE constexpr uint32_t SwizzledOffset(int row, int chunk) {
  return row * kRowBytes + ((chunk ^ (row % 8)) * 16);
}

}  // namespace kernelserve::sm90
