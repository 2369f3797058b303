// Computes a query's softmax statistics again, where its lse has lost the sum (see statistics.h).
//
// The main kernel subtracts the maximum found here from its own scores, so the two must agree in
// every bit. They do because mma.sync and wgmma add up a run of 16 channels alike, and both kernels
// take the runs in order. Few calls come here, so operands are read straight from global memory.
#pragma once

#include <numbers>

#include "kernels/lib/attention/statistics.h"
#include "kernels/lib/mma/sm80_ptx.cuh"
#include "kernels/lib/sm90/attention/backward.h"
#include "kernels/lib/sm90/attention/fragment.cuh"

namespace kernelserve::attention::fmha::backward {

inline constexpr int kWarpQueries = sm90::kWarpSize / kQuad;

// Each quad of lanes brings one vector for each side. A lane gets the products of
// its own `left` with the `right` of quads ThreadColumn() and ThreadColumn() + 1.
template <typename T>
__device__ inline float2 WarpDots(const T* left, const T* right, int dim) {
  const auto load = [&](const T* vector, int channel) {
    if (channel >= dim) return 0U;
    return __ldg(reinterpret_cast<const uint32_t*>(vector + channel + ThreadColumn()));
  };
  float dots[4] = {};
#pragma unroll 1
  for (int c = 0; c < dim; c += 16) {
    sm80::WarpMma<T>(dots, {load(left, c), 0, load(left, c + 8), 0}, load(right, c),
                     load(right, c + 8));
  }
  return {dots[0], dots[1]};
}

// An online softmax of logits that have yet to be multiplied by the positive `to_log2`.
struct SoftmaxState {
  float to_log2;
  float max = kHidden;
  float sum = 0;
  float dp_sum = 0;  // Of each exponential times its dp.

  __device__ float Exp(float logit) const {
    return sm90::FastExp2((logit - SoftmaxShift(max)) * to_log2);
  }

  __device__ void Raise(float peak) {
    const float before = max;
    max = fmaxf(max, peak);
    sum *= Exp(before);
    dp_sum *= Exp(before);
  }
};

struct RecomputedRow {
  // Before the scale, and so the least score if that is negative. For sweeps, after scale and mask.
  float max;
  float sum;
  float delta;
  float lse;
};

// The whole warp calls it, and each quad takes one of the queries from `first_query` on.
template <typename T, bool kSweeps>
__device__ inline RecomputedRow RecomputeRow(const Args& args, Sequence s, int64_t head,
                                             int64_t first_query) {
  const Params& p = args.p;
  ApplyTargets(args.num_targets, s);
  const int quad = sm90::LaneIndex() / kQuad;
  const int64_t query = Clamp(first_query + quad, 0, s.queries - 1);
  const Range own = VisibleKeys(p, s, query);
  const Range all = VisibleKeys(p, s, first_query, first_query + kWarpQueries - 1);
  const T* q = static_cast<const T*>(p.q) + s.QueryOffset(p.q_strides, query, head);
  const T* d_out =
      static_cast<const T*>(args.d_out_data) + s.QueryOffset(p.out_strides, query, head);
  const KeyPlace start = {s.kv_index, s.k_start};
  const T* k = static_cast<const T*>(p.k) + start.Offset(p.k_strides, head / p.group);
  const T* v = static_cast<const T*>(p.v) + start.Offset(p.v_strides, head / p.group);

  const float scale = kSweeps ? 1 : p.scale;
  const float sign = copysignf(1, scale);
  SoftmaxState softmax = {fabsf(scale) * std::numbers::log2e_v<float>};
  const int own_begin = static_cast<int>(own.begin) - ThreadColumn();
  const int own_end = static_cast<int>(own.end) - ThreadColumn();
  const int end = static_cast<int>(all.end);
  for (int first = static_cast<int>(all.begin); first < end; first += kWarpQueries) {
    const auto logit = [&](float score, int column) {
      const int key = first + column;
      const bool seen = own_begin <= key && key < own_end;
      if (!kSweeps || !seen) return seen ? sign * score : kHidden;
      score = __fmul_rn(score, p.scale);
      if (!p.mask.present) return score;
      return ApplyMask(p.mask, p.mask.Row(s.index, head, query), key + ThreadColumn(), score);
    };
    const int key = min(first + quad, end - 1);
    const float2 scores = WarpDots(q, k + key * p.k_strides.token, p.head_dim);
    const float2 logits = {logit(scores.x, 0), logit(scores.y, 1)};
    softmax.Raise(fmaxf(logits.x, logits.y));
    const float2 exps = {softmax.Exp(logits.x), softmax.Exp(logits.y)};
    if (__all_sync(~0U, exps.x == 0 && exps.y == 0)) continue;
    const float2 dp = WarpDots(d_out, v + key * p.v_strides.token, p.value_dim);
    softmax.sum += exps.x + exps.y;
    softmax.dp_sum += (exps.x == 0 ? 0 : exps.x * dp.x) + (exps.y == 0 ? 0 : exps.y * dp.y);
  }
  softmax.Raise(QuadMax(softmax.max));
  const float sum = QuadSum(softmax.sum);
  return {.max = sign * softmax.max,
          .sum = sum,
          .delta = QuadSum(softmax.dp_sum) / sum,
          .lse = softmax.max * fabsf(scale) + logf(sum)};
}

}  // namespace kernelserve::attention::fmha::backward
