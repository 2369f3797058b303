// What happens to a tile of scores only at a task's edges, or under a rare option.
#pragma once

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/attention/prefill_task.cuh"

namespace kernelserve::attention::fmha::prefill {

template <int kCount>
__device__ inline void ScaleAndCap(float (&scores)[kCount], float scale, float cap) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] *= scale;
  if (cap == 0) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] = FastTanh(scores[i]) * cap;
}

// The elements of the thread's two rows of the mask, from its first column in the tile on.
struct MaskRows {
  int64_t offsets[2];
  int columns[2];  // That exist.
  int tile_keys;   // The same from the tile's first column on, which the whole warp agrees on.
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
template <typename Element, typename Word, int kCount, typename Apply>
__device__ inline void ApplyElements(float (&scores)[kCount], const void* mask,
                                     const MaskRows& rows, Apply apply) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): for some masks a word is one element.
  constexpr int kPerWord = sizeof(Word) / sizeof(Element);
  constexpr int kBatch = 8 * kPerWord;
  const Element* starts[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    starts[r] = static_cast<const Element*>(mask) + rows.offsets[r];
    PrefetchNextTile(starts[r], rows.columns[r], 2 * kCount);
  }
#pragma unroll
  for (int i = 0; i < kCount; i += kPerWord) {
    // The branch also keeps the compiler from starting more loads than there are registers for.
    if (i % kBatch == 0 && ColumnOf(i) >= rows.tile_keys) return;
    const uint32_t bits = LoadIf(ColumnOf(i) < rows.columns[RowOf(i)],
                                 reinterpret_cast<const Word*>(starts[RowOf(i)] + ColumnOf(i)));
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

template <typename T, int kCount>
__device__ inline void ApplyMaskInput(float (&scores)[kCount], const Args& args, const Task& task,
                                      int key) {
  const Mask& mask = args.p.mask;
  const int first = key + ThreadColumn();
  MaskRows rows = {.tile_keys = task.keys - key};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows.offsets[r] = task.mask_offset + ThreadRow(r) * mask.query_stride + first * mask.key_stride;
    rows.columns[r] = ThreadRow(r) < task.rows ? task.keys - first : 0;
  }
  const auto show = [](float score, uint32_t bits) { return bits != 0 ? score : kHidden; };
  const auto add = [](float score, uint32_t bits) { return score + gpu::Unpack2<T>(bits).x; };
  const auto add_f32 = [](float score, uint32_t bits) { return score + __uint_as_float(bits); };
  const bool pairs = args.even_mask_rows && task.mask_offset % 2 == 0;
  if (mask.key_stride != 0) {
    if (mask.dtype == DType::kBool || mask.dtype == DType::kU8) {
      return pairs ? ApplyElements<uint8_t, uint16_t>(scores, mask.data, rows, show)
                   : ApplyElements<uint8_t, uint8_t>(scores, mask.data, rows, show);
    }
    if (mask.dtype == gpu::kDTypeOf<T>) {
      return pairs ? ApplyElements<uint16_t, uint32_t>(scores, mask.data, rows, add)
                   : ApplyElements<uint16_t, uint16_t>(scores, mask.data, rows, add);
    }
    if (mask.dtype == DType::kF32) {
      return ApplyElements<uint32_t, uint32_t>(scores, mask.data, rows, add_f32);
    }
  }
  ApplyAnyMask(scores, mask, rows);
}

// Hides the keys outside each row's window, and those past the task's last.
template <int kCount>
__device__ inline void HideOutsideWindow(float (&scores)[kCount], const Task& task, int key,
                                         float hidden) {
  const int first = key + ThreadColumn();
  int begin[2];
  int end[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    begin[r] = task.low + ThreadRow(r) - first;
    end[r] = min(task.high + ThreadRow(r), task.keys) - first;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (ColumnOf(i) < begin[RowOf(i)] || ColumnOf(i) >= end[RowOf(i)]) scores[i] = hidden;
  }
}

// The keys that all of a warpgroup's rows see.
struct KeyRange {
  int begin;
  int end;

  __device__ static KeyRange InWindow(const Task& task, int first_row) {
    return {task.low + first_row + kWarpgroupRows - 1, min(task.high + first_row, task.keys)};
  }

  __device__ bool Covers(int key, int count) const { return begin <= key && key + count <= end; }
};

}  // namespace kernelserve::attention::fmha::prefill
