// Applies a mask's elements, from global memory, to a thread's share of a tile of scores.
#pragma once

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/sm90/attention/fragment.cuh"

namespace kernelserve::attention::fmha {

// The elements of the thread's two rows of the mask, from its first column in the tile on.
struct MaskRows {
  int64_t offsets[2];
  int columns[2];    // That exist.
  int tile_columns;  // The same from the tile's first column on, which the whole warp agrees on.
};

// The bits of a word, or 0 without a load. Written as a predicate, which unlike a branch lets many
// loads be in flight.
template <typename Word>
__device__ inline uint32_t LoadIf(bool exists, const Word* word) {
  uint32_t bits = 0;
#define KS_LOAD(TYPE)                                                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." TYPE " %0, [%1]; }" \
               : "+r"(bits)                                                                 \
               : "l"(word), "r"(static_cast<int>(exists)))
  if constexpr (sizeof(Word) == 1) KS_LOAD("u8");
  if constexpr (sizeof(Word) == 2) KS_LOAD("u16");
  if constexpr (sizeof(Word) == 4) KS_LOAD("u32");
#undef KS_LOAD
  return bits;
}

// Masks are larger than L2, and a load from memory would stall the warp several times a tile.
template <typename Element>
__device__ inline void PrefetchNextTile(const Element* start, int columns, int tile_keys) {
  constexpr int kLineElements = 128 / sizeof(Element);
  const int ahead = threadIdx.x % kQuad * kLineElements;
  if (ahead < tile_keys && tile_keys + ahead < columns) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(start + tile_keys + ahead));
  }
}

// scores[i] = apply(scores[i], the bits of its element). A Word is one element, or two if all rows
// start on a multiple of two.
template <typename Element, typename Word, bool kStrided, int kCount, typename Apply>
__device__ inline void ApplyElements(float (&scores)[kCount], const void* mask, uint32_t stride,
                                     const MaskRows& rows, Apply apply) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): for some masks a word is one element.
  constexpr int kPerWord = sizeof(Word) / sizeof(Element);
  constexpr int kBatch = kStrided ? kCount / 2 : 8 * kPerWord;
  const Element* starts[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    starts[r] = static_cast<const Element*>(mask) + rows.offsets[r];
    if constexpr (!kStrided) PrefetchNextTile(starts[r], rows.columns[r], 2 * kCount);
  }
#pragma unroll
  for (int i = 0; i < kCount; i += kPerWord) {
    // The branch also keeps the compiler from starting more loads than there are registers for.
    if (i % kBatch == 0 && ColumnOf(i) >= rows.tile_columns) return;
    const Element* element = starts[RowOf(i)] + int64_t{ColumnOf(i)} * (kStrided ? stride : 1);
    const uint32_t bits =
        LoadIf(ColumnOf(i) < rows.columns[RowOf(i)], reinterpret_cast<const Word*>(element));
    scores[i] = apply(scores[i], static_cast<Element>(bits));
    if constexpr (kPerWord == 2) scores[i + 1] = apply(scores[i + 1], bits >> 8 * sizeof(Element));
  }
}

// For any mask. Registers cannot be indexed, so the scores rotate past a loop that stays short.
template <int kCount>
__device__ inline void ApplyAnyMask(float (&scores)[kCount], const Mask& mask,
                                    const MaskRows& rows) {
  constexpr int kScoresPerIteration = 4;
#pragma unroll 1
  for (int column = 0; column < 2 * kCount; column += 2 * kScoresPerIteration) {
    float masked[kScoresPerIteration];
#pragma unroll
    for (int i = 0; i < kScoresPerIteration; ++i) {
      const int key = column + ColumnOf(i);
      masked[i] = key < rows.columns[RowOf(i)]
                      ? ApplyMask(mask, rows.offsets[RowOf(i)], key, scores[i])
                      : scores[i];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = i + kScoresPerIteration < kCount ? scores[i + kScoresPerIteration]
                                                   : masked[i + kScoresPerIteration - kCount];
    }
  }
}

// Columns are mask.key_stride apart, which is 0 or 1 unless kStrided. `pairs` says that they are
// neighbours, and that every row starts on a multiple of two.
template <typename T, bool kStrided, int kCount>
__device__ inline void ApplyMaskRows(float (&scores)[kCount], const Mask& mask,
                                     const MaskRows& rows, bool pairs = false) {
  const auto show = [](float score, uint32_t bits) { return bits != 0 ? score : kHidden; };
  const auto add = [](float score, uint32_t bits) { return score + gpu::Unpack2<T>(bits).x; };
  const auto add_f32 = [](float score, uint32_t bits) { return score + __uint_as_float(bits); };
  const auto stride = static_cast<uint32_t>(mask.key_stride);
  if (mask.key_stride != 0) {
    if (mask.dtype == DType::kBool || mask.dtype == DType::kU8) {
      return pairs
                 ? ApplyElements<uint8_t, uint16_t, kStrided>(scores, mask.data, stride, rows, show)
                 : ApplyElements<uint8_t, uint8_t, kStrided>(scores, mask.data, stride, rows, show);
    }
    if (mask.dtype == gpu::kDTypeOf<T>) {
      return pairs
                 ? ApplyElements<uint16_t, uint32_t, kStrided>(scores, mask.data, stride, rows, add)
                 : ApplyElements<uint16_t, uint16_t, kStrided>(scores, mask.data, stride, rows,
                                                               add);
    }
    if (mask.dtype == DType::kF32) {
      return ApplyElements<uint32_t, uint32_t, kStrided>(scores, mask.data, stride, rows, add_f32);
    }
  }
  ApplyAnyMask(scores, mask, rows);
}

}  // namespace kernelserve::attention::fmha
