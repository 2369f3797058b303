// The online softmax, as the score function of the main loop.
#pragma once

#include <numbers>

#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/attention/device.cuh"
#include "kernels/ops/attention/sm90/prefill_fragment.cuh"
#include "kernels/ops/attention/sm90/prefill_masks.cuh"

namespace kernelserve::attention::prefill {

// Weights are taken relative to a reference score, which follows the row's maximum only when that
// has grown by much. Most blocks then need no exchange between lanes and no rescaling of the
// output.
class Softmax {
 public:
  __device__ explicit Softmax(const Args& args)
      : to_log2_(args.late_scale * std::numbers::log2e_v<float>) {}

  // Holds every key that the task's queries see. The task's keys are not set yet.
  __device__ static Range KeysFor(const Args& args, const Sequence& s, const Task& task) {
    return VisibleKeys(args.p, s, task.first_query, task.first_query + task.rows - 1);
  }

  // The keys whose scores a warpgroup need not adjust.
  __device__ static ClearKeys PlainKeys(const Args& args, const Task& task, int first_row) {
    const ClearKeys clear = ClearKeys::InWindow(task, first_row);
    return {clear.begin, args.scale_first || args.p.mask.present ? 0 : clear.end};
  }

  template <typename T, int kCount>
  __device__ static void Adjust(float (&scores)[kCount], const Args& args, const Task& task,
                                int key, int first_row) {
    if (args.scale_first) ScaleAndCap(scores, args.early_scale, args.p.softcap);
    if (args.p.mask.present) ApplyMaskInput<T>(scores, args, task, key);
    if (!ClearKeys::InWindow(task, first_row).Cover(key, 2 * kCount)) {
      HideOutsideWindow(scores, task, key, kHidden);
    }
  }

  // Replaces scores by weights. If it returns true (in the whole warp), what has been summed for
  // each row so far must be multiplied by that row's factor.
  template <int kCount>
  __device__ bool Weigh(float (&scores)[kCount], float (&factors)[2]) {
    float peaks[2];
    float shifts[2];
    bool stale = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      peaks[r] = ReduceRow(scores, r, [](float a, float b) { return fmaxf(a, b); });
      shifts[r] = references_[r] * to_log2_;
      stale |= Outgrows(peaks[r], r) | (fabsf(shifts[r]) > kLargestShift);
    }
    const bool moved = __any_sync(~0U, stale);
    if (moved) {
#pragma unroll
      for (int r = 0; r < 2; ++r) factors[r] = Follow(QuadMax(peaks[r]), r);
#pragma unroll
      for (int r = 0; r < 2; ++r) shifts[r] = ShiftRow(scores, r);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = FastExp2(fmaf(scores[i], to_log2_, -shifts[RowOf(i)]));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      sums_[r] += ReduceRow(scores, r, [](float a, float b) { return a + b; });
    }
    sm90::KeepInRegisters(sums_);  // Or the additions sink below the exponentials that hide them.
    return moved;
  }

  // Ends a task: writes its lse, gives the last factor of each row, and starts afresh.
  __device__ void Finish(const Args& args, const Task& task, float (&factors)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = QuadSum(sums_[r]);
      factors[r] = sum == 0 ? 0 : __fdividef(1, sum);
      if (args.p.lse != nullptr && ThreadColumn() == 0 && ThreadRow(r) < task.rows &&
          task.first_column == 0) {
        args.p.lse[task.lse_offset + ThreadRow(r)] = references_[r] * args.late_scale + logf(sum);
      }
      references_[r] = kHidden;
      sums_[r] = 0;
    }
  }

 private:
  // Both are powers of two. A weight may reach 2^8, which f16 holds with room to spare.
  static constexpr float kSlack = 8;
  // Up to here, rounding a scaled reference costs less than rounding a weight does.
  static constexpr float kLargestShift = 512;

  // In two chains, which halves the wait for each step's result.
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

  __device__ bool Outgrows(float peak, int r) const {
    return (peak - references_[r]) * to_log2_ > kSlack;
  }

  // Moves the reference if it must, and returns the factor for earlier weights.
  __device__ float Follow(float peak, int r) {
    const bool moves = Outgrows(peak, r);
    const float factor = moves ? FastExp2((references_[r] - peak) * to_log2_) : 1;
    references_[r] = moves ? peak : references_[r];
    sums_[r] *= factor;
    return factor;
  }

  // Returns what to subtract after scaling. A huge reference, such as a mask's lowest finite value,
  // is subtracted here instead, where that is exact.
  template <int kCount>
  __device__ float ShiftRow(float (&scores)[kCount], int r) const {
    const float reference = SoftmaxShift(references_[r]);
    const float shift = reference * to_log2_;
    const bool huge = fabsf(shift) > kLargestShift;
    if (!__any_sync(~0U, huge)) return shift;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (RowOf(i) == r) scores[i] -= huge ? reference : 0;
    }
    return huge ? 0 : shift;
  }

  float to_log2_;
  float references_[2] = {kHidden, kHidden};
  float sums_[2] = {};  // Of this thread's columns.
};

}  // namespace kernelserve::attention::prefill
