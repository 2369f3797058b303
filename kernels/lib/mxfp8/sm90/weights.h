// MXFP8 weights as operand A of the Hopper GEMM: where a thread finds its elements and
// scales, and how they become bf16.
//
// A value that this cannot give exactly becomes NaN or Inf instead, and so does every sum that it
// enters. The epilogue works those sums out again; see epilogue.cuh.
#pragma once

#include <cstdint>

#include "kernels/lib/mxfp8/format.h"
#include "kernels/lib/sm90/gemm/work_tile.h"

namespace kernelserve::sm90::gemm {

inline constexpr int kRowScales = kBlockK / mxfp8::kBlock;  // In one panel.
inline constexpr int kTileScales = kTileRows * kRowScales;

// A stage of narrow tiles takes so little time that waiting for it would count, so it has two
// panels of kBlockK values. Wide tiles have room for one.
inline constexpr int kDeepPanels = 2;
inline constexpr int kDeepWidth = 64;
constexpr int PanelsFor(int width) { return width <= kDeepWidth ? kDeepPanels : 1; }
template <int kPanels>
inline constexpr int kWidest = kPanels == 1 ? kMaxWidth : kDeepWidth;

// A stage holds the elements, their scales, and x. The scales take the room of eight rows of x,
// which keeps those aligned.
inline constexpr int kScaleRows = 8;

// The two elements for register i of a fragment, for one of both consumers' threads, in a tile that
// is swizzled by its 64 or 128 `row_bytes`. PTX puts that register in row lane/4 + 8*(i%2) of the
// warp's 16, at k = 2*(lane%4) + 8*(i/2). The step goes in after the tile, or the compiler would
// keep every offset in a register of its own.
KS_HOST_DEVICE constexpr uint32_t ElementPairAddress(uint32_t tile, uint32_t row_bytes, int thread,
                                                     int step, int i) {
  const uint32_t row = (thread / 32 * 16 + thread % 32 / 4) * row_bytes;
  const uint32_t first = tile + row + (row / 8 & (row_bytes - 16)) + thread % 4 * 2;
  return (first ^ step * 16) + i % 2 * 8 * row_bytes + i / 2 * 8;
}

// Scales are packed by matrix, then tile, then panel. Within one, those of a thread's two rows
// lie together.
KS_HOST_DEVICE constexpr int PackedScaleOffset(int row, int column) {
  return ((row / 16 * 8 + row % 8) * 2 + row / 8 % 2) * kRowScales + column;
}

// A thread's scales of a panel make one word, and this byte of it is for register i of a fragment.
KS_HOST_DEVICE constexpr int ThreadScalesOffset(int thread) { return thread / 4 * 2 * kRowScales; }
KS_HOST_DEVICE constexpr int ThreadScaleByte(int step, int i) {
  return i % 2 * kRowScales + step * 16 % kBlockK / mxfp8::kBlock;
}

// Along one row. It suits stages of either depth.
KS_HOST_DEVICE inline int64_t PackedPanels(const mxfp8::Layout& w) {
  return RoundUp(CeilDiv(w.k, kBlockK), kDeepPanels);
}

KS_HOST_DEVICE inline int64_t PackedScaleTiles(const mxfp8::Layout& w) {
  return w.matrices * CeilDiv(w.rows, kTileRows) * PackedPanels(w);
}

// A word after the scales says whether any is above kGreatestUsualScale.
KS_HOST_DEVICE inline int64_t UnusualFlagOffset(const mxfp8::Layout& w) {
  return PackedScaleTiles(w) * kTileScales;
}

// From this scale byte on, no element is too small for bf16.
inline constexpr int kLeastExactScale = 3;

// A block's packed scale. It is kNaNScale if an element is NaN, or may be too small for bf16, so
// the main loop need not look for either.
KS_HOST_DEVICE inline uint8_t PackedScale(uint8_t scale,
                                          const uint32_t (&words)[mxfp8::kBlock / 4]) {
  // Takes the magnitudes that are at fault past 0x7f.
  const uint32_t carry = scale < kLeastExactScale ? 0x7f7f7f7fU : 0x01010101U;
  uint32_t accum = 0;
  for (const uint32_t word : words) accum |= (word & 0x7f7f7f7fU) + carry;
  return (accum & 0x80808080U) != 0 ? mxfp8::kNaNScale : scale;
}

// From two elements, each sign-extended to 16 bits, to two bf16 values of 2^-120 times their size.
// The exponent's bits only move, so subnormals stay subnormals and come out right too.
KS_HOST_DEVICE constexpr uint32_t AsTinyBf16(uint32_t elements) {
  return elements << 4 & 0x87f087f0U;
}

// Scale byte s as two bf16 values, whose exponents have the same bias. kNaNScale gives Inf.
KS_HOST_DEVICE constexpr uint32_t ScaleAsBf16(uint32_t scale) { return scale * 0x00800080U; }

inline constexpr int kTinyShift = 120;
inline constexpr uint32_t kTinyToWhole = ScaleAsBf16(127 + kTinyShift);

// Up to this scale byte, which holds values to 57,344, one multiplication does the work of both.
inline constexpr int kGreatestUsualScale = 254 - kTinyShift;

}  // namespace kernelserve::sm90::gemm
