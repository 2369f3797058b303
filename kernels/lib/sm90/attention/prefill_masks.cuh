// What happens to a tile of scores only at a task's edges, or under a rare option.
#pragma once

#include "kernels/lib/sm90/attention/mask_rows.cuh"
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

template <typename T, int kCount>
__device__ inline void ApplyMaskInput(float (&scores)[kCount], const Args& args, const Task& task,
                                      int key) {
  const Mask& mask = args.p.mask;
  const int first = key + ThreadColumn();
  MaskRows rows = {.tile_columns = task.keys - key};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows.offsets[r] = task.mask_offset + ThreadRow(r) * mask.query_stride + first * mask.key_stride;
    rows.columns[r] = ThreadRow(r) < task.rows ? task.keys - first : 0;
  }
  ApplyMaskRows<T, false>(scores, mask, rows, args.even_mask_rows && task.mask_offset % 2 == 0);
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
