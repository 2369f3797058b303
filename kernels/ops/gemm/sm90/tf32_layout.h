// Where a thread finds its TF32 fragments in an MN-major operand. wgmma cannot transpose 32-bit
// values itself, so such an operand goes through the registers.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/swizzle.h"

namespace kernelserve::sm90::gemm {

inline constexpr int kTf32Depth = kRowBytes / 4;  // Of a k-block, and the side of a box.
inline constexpr int kTf32StepDepth = 8;

// Value i of a fragment is in row lane/4 + 8*(i%2) of the warp's 16, at k = lane%4 + 4*(i/2). In
// that order, the two halves of a warp would read the same banks. So the upper half starts with
// values 2 and 3: its load j fetches value j^2.
KS_HOST_DEVICE constexpr bool LoadsCrosswise(int thread) { return thread % 32 >= 16; }

// Of load j by a thread of the warpgroup whose two boxes start at `tile`. Under the swizzle, going
// 8 rows down or 4 values along k only flips bits of the first load's address.
KS_HOST_DEVICE constexpr uint32_t Tf32LoadAddress(uint32_t tile, int thread, int step, int j) {
  const int row = thread / 32 * 16 + thread % 32 / 4;
  const int k = thread % 4 + (LoadsCrosswise(thread) ? 4 : 0);
  const uint32_t first = tile + row / kTf32Depth * kTf32Depth * kRowBytes +
                         SwizzledOffset(k, row % kTf32Depth / 4) + row % 4 * 4;
  return (first ^ SwizzledOffset(j / 2 * 4, j % 2 * 2)) + step * kTf32StepDepth * kRowBytes;
}

}  // namespace kernelserve::sm90::gemm
