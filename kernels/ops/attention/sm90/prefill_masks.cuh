// What happens to a block of scores only at a task's edges, or under a rare option.
#pragma once

#include "kernels/ops/attention/device.cuh"
#include "kernels/ops/attention/sm90/prefill_fragment.cuh"
#include "kernels/ops/attention/sm90/prefill_tasks.cuh"

namespace kernelserve::attention::prefill {

template <int kCount>
__device__ inline void ScaleAndCap(float (&scores)[kCount], const Params& p) {
  const float scale = p.softcap == 0 ? p.scale : __fdividef(p.scale, p.softcap);
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] *= scale;
  if (p.softcap == 0) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(scores[i]));
    scores[i] *= p.softcap;
  }
}

// The elements of the thread's two rows of the mask, from its first column in the block on.
struct MaskRows {
  int64_t offsets[2];
  int columns[2];  // That exist.
};

// Two adjacent elements, or zeros without a load. Written as a predicate, which unlike a branch
// lets many loads be in flight.
template <typename Element>
__device__ inline uint2 LoadPairIf(bool exists, const Element* pair) {
  uint2 bits = {};
#define KS_LOAD(TYPE, INTO)                                                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.nc." TYPE " " INTO ", [%2]; }" \
               : "+r"(bits.x), "+r"(bits.y)                                                       \
               : "l"(pair), "r"(static_cast<int>(exists)))
  if constexpr (sizeof(Element) == 1) KS_LOAD("u16", "%0");
  if constexpr (sizeof(Element) == 2) KS_LOAD("u32", "%0");
  if constexpr (sizeof(Element) == 4) KS_LOAD("v2.u32", "{%0,%1}");
#undef KS_LOAD
  return bits;
}

// Calls apply(two adjacent scores, the bits of their elements), for rows that start on a pair.
template <typename Element, int kCount, typename Apply>
__device__ inline void ApplyPairs(float (&scores)[kCount], const void* mask, const MaskRows& rows,
                                  int block_keys, Apply apply) {
  constexpr int kBatch = sizeof(Element) == 4 ? 8 : 16;  // Scores; their loads fill 8 registers.
  const Element* starts[2] = {static_cast<const Element*>(mask) + rows.offsets[0],
                              static_cast<const Element*>(mask) + rows.offsets[1]};
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    // The branch also keeps the compiler from starting more loads than there are registers for.
    if (i % kBatch == 0 && ColumnOf(i) >= block_keys) return;
    const int r = RowOf(i);
    apply(scores[i], scores[i + 1],
          LoadPairIf(ColumnOf(i) < rows.columns[r], starts[r] + ColumnOf(i)));
  }
}

// For any mask. Registers cannot be indexed, so the scores rotate past a loop that stays short.
template <int kCount>
__device__ inline void ApplyAnyMask(float (&scores)[kCount], const Mask& mask,
                                    const MaskRows& rows) {
  constexpr int kTrip = 4;
#pragma unroll 1
  for (int column = 0; column < 2 * kCount; column += 2 * kTrip) {
    float masked[kTrip];
#pragma unroll
    for (int i = 0; i < kTrip; ++i) {
      const int key = column + ColumnOf(i);
      masked[i] = key < rows.columns[RowOf(i)]
                      ? ApplyMask(mask, rows.offsets[RowOf(i)], key, scores[i])
                      : scores[i];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = i + kTrip < kCount ? scores[i + kTrip] : masked[i + kTrip - kCount];
    }
  }
}

template <typename T, int kCount>
__device__ inline void ApplyMaskInput(float (&scores)[kCount], const Args& args, const Task& task,
                                      int key) {
  const Mask& mask = args.p.mask;
  const int first = key + ThreadColumn();
  const int block_keys = task.keys - key;
  MaskRows rows;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows.offsets[r] = task.mask_offset + ThreadRow(r) * mask.query_stride + first * mask.key_stride;
    rows.columns[r] = ThreadRow(r) < task.rows ? task.keys - first : 0;
  }
  if (!args.mask_in_pairs || task.mask_offset % 2 != 0) {
    ApplyAnyMask(scores, mask, rows);
  } else if (mask.dtype == DType::kF32) {
    ApplyPairs<float>(scores, mask.data, rows, block_keys, [](float& a, float& b, uint2 bits) {
      a += __uint_as_float(bits.x);
      b += __uint_as_float(bits.y);
    });
  } else if (mask.additive) {
    ApplyPairs<T>(scores, mask.data, rows, block_keys, [](float& a, float& b, uint2 bits) {
      a += gpu::Unpack2<T>(bits.x).x;
      b += gpu::Unpack2<T>(bits.x).y;
    });
  } else {
    ApplyPairs<uint8_t>(scores, mask.data, rows, block_keys, [](float& a, float& b, uint2 bits) {
      a = (bits.x & 0x00ff) != 0 ? a : kHidden;
      b = (bits.x & 0xff00) != 0 ? b : kHidden;
    });
  }
}

// Hides the keys outside each row's window, and those past the task's last.
template <int kCount>
__device__ inline void HideOutsideWindow(float (&scores)[kCount], const Task& task, int key) {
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
    if (ColumnOf(i) < begin[RowOf(i)] || ColumnOf(i) >= end[RowOf(i)]) scores[i] = kHidden;
  }
}

// The keys that all of some rows see.
struct ClearKeys {
  int begin;
  int end;

  __device__ ClearKeys(const Task& task, int first_row, int rows)
      : begin(task.low + first_row + rows - 1), end(min(task.high + first_row, task.keys)) {}

  __device__ bool Cover(int key, int count) const { return begin <= key && key + count <= end; }
};

template <typename T, int kCount>
__device__ inline void AdjustScores(float (&scores)[kCount], const Args& args, const Task& task,
                                    int key, int first_row) {
  if (args.scale_first) ScaleAndCap(scores, args.p);
  if (args.p.mask.present) ApplyMaskInput<T>(scores, args, task, key);
  if (!ClearKeys(task, first_row, kGroupRows).Cover(key, 2 * kCount))
    HideOutsideWindow(scores, task, key);
}

}  // namespace kernelserve::attention::prefill
