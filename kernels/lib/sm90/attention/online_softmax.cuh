// The online softmax, as the score function of the main loop.
#pragma once

#include <numbers>

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/attention/prefill_masks.cuh"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::attention::fmha::prefill {

// Rescaling is conditional, as in FlashAttention-4: row_max_ follows a row's true maximum only when
// that has grown by much. Most tiles then need no exchange between lanes and no rescaling of the
// output.
class OnlineSoftmax {
 public:
  __device__ explicit OnlineSoftmax(const Args& args)
      : to_log2_(args.late_scale * std::numbers::log2e_v<float>) {}

  // Holds every key that the task's queries see. The task's keys are not set yet.
  __device__ static Range KeysFor(const Args& args, const Sequence& s, const Task& task) {
    return VisibleKeys(args.p, s, task.first_query, task.first_query + task.rows - 1);
  }

  // The keys whose scores a warpgroup need not pass to ScaleAndMask.
  __device__ static KeyRange UnmaskedKeys(const Args& args, const Task& task, int first_row) {
    const KeyRange unmasked = KeyRange::InWindow(task, first_row);
    return {unmasked.begin, args.scale_first || args.p.mask.present ? 0 : unmasked.end};
  }

  template <typename T, int kCount>
  __device__ static void ScaleAndMask(float (&scores)[kCount], const Args& args, const Task& task,
                                      int key, int first_row, Coverage coverage = kMixed) {
    if (args.scale_first) ScaleAndCap(scores, args.early_scale, args.p.softcap);
    if (args.p.mask.present && coverage == kMixed) ApplyMaskInput<T>(scores, args, task, key);
    if (coverage == kMasked || !KeyRange::InWindow(task, first_row).Covers(key, 2 * kCount)) {
      HideOutsideWindow(scores, task, coverage == kMasked ? task.keys : key, kHidden);
    }
  }

  // Comes before a task's first scores, and before the previous task's Finalize.
  __device__ static void Begin(const Args& /*args*/, const Task& /*task*/) {}

  // Replaces scores by probabilities. If it returns true (in the whole warp), what has been summed
  // for each row so far must be multiplied by that row's factor.
  template <int kCount>
  __device__ bool ToProbabilities(float (&scores)[kCount], float (&factors)[2]) {
    float tile_max[2];
    float shifts[2];
    bool stale = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      tile_max[r] = ReduceRow(scores, r, [](float a, float b) { return fmaxf(a, b); });
      shifts[r] = row_max_[r] * to_log2_;
      stale |= ExceedsThreshold(tile_max[r], r) | (fabsf(shifts[r]) > kLargestShift);
    }
    const bool moved = __any_sync(~0U, stale);
    if (moved) {
#pragma unroll
      for (int r = 0; r < 2; ++r) factors[r] = UpdateRowMax(QuadMax(tile_max[r]), r);
#pragma unroll
      for (int r = 0; r < 2; ++r) shifts[r] = ShiftRow(scores, r);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = FastExp2(fmaf(scores[i], to_log2_, -shifts[RowOf(i)]));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      row_sum_[r] += ReduceRow(scores, r, [](float a, float b) { return a + b; });
    }
    // Without this, the additions sink below the exponentials that hide their latency.
    sm90::KeepInRegisters(row_sum_);
    return moved;
  }

  // Ends a task: writes its lse, gives the last factor of each row, and starts afresh.
  __device__ void Finalize(const Args& args, const Task& task, float (&factors)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = RowSum(r);
      factors[r] = sum == 0 ? 0 : __fdividef(1, sum);
      if (args.p.lse != nullptr && ThreadColumn() == 0 && ThreadRow(r) < task.rows &&
          task.first_column == 0) {
        args.p.lse[task.lse_offset + ThreadRow(r)] = row_max_[r] * args.late_scale + logf(sum);
      }
      row_max_[r] = kHidden;
      row_sum_[r] = 0;
    }
  }

 protected:
  __device__ float to_log2() const { return to_log2_; }
  __device__ float RowMax(int r) const { return row_max_[r]; }
  __device__ float RowSum(int r) const { return QuadSum(row_sum_[r]); }

 private:
  // This is in the exponent of 2. A probability may reach 2^8, which f16 holds with room to spare.
  static constexpr float kRescaleThreshold = 8;
  // Up to here, rounding a scaled maximum costs less than rounding a probability does.
  static constexpr float kLargestShift = 512;

  // It uses two chains, which halves the wait for each step's result.
  template <int kCount, typename Combine>
  __device__ static float ReduceRow(const float (&values)[kCount], int r, Combine combine) {
    float even = values[2 * r];
    float odd = values[2 * r + 1];
#pragma unroll
    for (int i = 4 + 2 * r; i < kCount; i += 4) {
      even = combine(even, values[i]);
      odd = combine(odd, values[i + 1]);
    }
    return combine(even, odd);
  }

  __device__ bool ExceedsThreshold(float tile_max, int r) const {
    return (tile_max - row_max_[r]) * to_log2_ > kRescaleThreshold;
  }

  // Moves the row's maximum if it must, and returns the factor for earlier probabilities.
  __device__ float UpdateRowMax(float tile_max, int r) {
    const bool moves = ExceedsThreshold(tile_max, r);
    const float factor = moves ? FastExp2((row_max_[r] - tile_max) * to_log2_) : 1;
    row_max_[r] = moves ? tile_max : row_max_[r];
    row_sum_[r] *= factor;
    return factor;
  }

  // Returns what to subtract after scaling. A huge maximum, such as a mask's lowest finite value,
  // is subtracted here instead, where that is exact.
  template <int kCount>
  __device__ float ShiftRow(float (&scores)[kCount], int r) const {
    const float row_max = SoftmaxShift(row_max_[r]);
    const float shift = row_max * to_log2_;
    const bool huge = fabsf(shift) > kLargestShift;
    if (!__any_sync(~0U, huge)) return shift;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (RowOf(i) == r) scores[i] -= huge ? row_max : 0;
    }
    return huge ? 0 : shift;
  }

  float to_log2_;
  float row_max_[2] = {kHidden, kHidden};
  float row_sum_[2] = {};  // Of this thread's columns.
};

}  // namespace kernelserve::attention::fmha::prefill
