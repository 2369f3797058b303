// Reading a row of 16-bit values that starts anywhere, with copies that need 16-byte alignment: the
// aligned chunks around the row are copied, and then shifted down into place.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"

namespace kernelserve::attention::decode {

// Channels in 16 bytes, the unit of copies and of the swizzle.
inline constexpr int kChunk = 8;

// The values between a row's start and the aligned address below it.
KS_HOST_DEVICE constexpr int RowShift(int row, int dim) {
  return static_cast<int>(static_cast<uint32_t>(row) * static_cast<uint32_t>(dim) % kChunk);
}

// In elements of a tensor whose rows are `dim` long.
struct RawChunk {
  int64_t offset;
  int count;  // Nothing past the row's end is read, so zeros follow it. Row -1 is all zeros.

  // A row reaches into one chunk more than it would fill if it were aligned.
  KS_HOST_DEVICE static constexpr RawChunk Of(int row, int dim, int chunk) {
    const int start = chunk * kChunk - RowShift(row, dim);
    if (row < 0 || start >= dim) return {0, 0};
    return {int64_t{row} * dim + start, dim - start < kChunk ? dim - start : kChunk};
  }
};

// Replaces `low` by the kChunk values from `shift` on, of those in `low` and then `high`. Registers
// cannot be indexed at run time, so this moves by each bit of the shift in turn.
KS_HOST_DEVICE inline void ShiftDown(uint32_t (&low)[4], const uint32_t (&high)[4], int shift) {
  uint32_t words[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  for (int i = 0; i < 6; ++i) words[i] = (shift & 4) != 0 ? words[i + 2] : words[i];
  for (int i = 0; i < 5; ++i) words[i] = (shift & 2) != 0 ? words[i + 1] : words[i];
  for (int i = 0; i < 4; ++i) {
    low[i] = static_cast<uint32_t>((uint64_t{words[i + 1]} << 32 | words[i]) >> (shift & 1) * 16);
  }
}

}  // namespace kernelserve::attention::decode
