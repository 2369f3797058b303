// The score functions of precision=mxfp8's two passes through the prefill kernel.
#pragma once

#include "kernels/lib/sm90/attention/online_softmax.cuh"
#include "kernels/ops/attention/mxfp8/probabilities.cuh"

namespace kernelserve::attention::fmha::prefill {

// The first pass writes lse, and each row's Args::statistics: its maximum, and the base-2 logarithm
// of its sum. The two stay apart, as an lse would round the sum away where the maximum is large. A
// row that sees no key gets a logarithm of +inf, and so probabilities of 0.
class SoftmaxStatistics : public OnlineSoftmax {
 public:
  using OnlineSoftmax::OnlineSoftmax;

  __device__ void Finalize(const Args& args, const Task& task, float (&factors)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = RowSum(r);
      if (ThreadColumn() != 0 || ThreadRow(r) >= task.rows) continue;
      args.statistics[task.lse_offset + ThreadRow(r)] = {SoftmaxShift(RowMax(r)),
                                                         sum == 0 ? INFINITY : log2f(sum)};
    }
    OnlineSoftmax::Finalize(args, task, factors);
  }
};

// The second pass rounds the normalised probabilities. It hides keys as the first does.
class RoundedSoftmax : public OnlineSoftmax {
 public:
  using OnlineSoftmax::OnlineSoftmax;

  // Blocks count from the sequence's first key.
  __device__ static Range KeysFor(const Args& args, const Sequence& s, const Task& task) {
    const Range keys = OnlineSoftmax::KeysFor(args, s, task);
    return {keys.size() == 0 ? keys.end : keys.begin / mxfp8::kBlock * mxfp8::kBlock, keys.end};
  }

  __device__ void Begin(const Args& args, const Task& task) {
#pragma unroll
    for (int r = 0; r < 2; ++r) statistics_[r] = StatisticsOf(args, task, r);
  }

  template <int kCount>
  __device__ bool ToProbabilities(float (&scores)[kCount], float (& /*factors*/)[2]) const {
    constexpr int kLaneValues = mxfp8::kBlock / kQuad;  // Of one block.
    static_assert(kCount % (2 * kLaneValues) == 0);
#pragma unroll
    for (int block = 0; block < kCount / kLaneValues; ++block) {
      const int r = block % 2;
      const auto at = [&](int j) -> float& {
        return scores[block / 2 * 2 * kLaneValues + j / 2 * 4 + 2 * r + j % 2];
      };
#pragma unroll
      for (int j = 0; j < kLaneValues; ++j) {
        at(j) = FastExp2(fmaf(at(j) - statistics_[r].x, to_log2(), -statistics_[r].y));
      }
      in_mxfp8::RoundProbabilities<kLaneValues>(at, [](float largest) { return QuadMax(largest); });
    }
    return false;
  }

  __device__ static void Finalize(const Args& args, const Task& task, float (&factors)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) factors[r] = StatisticsOf(args, task, r).y == INFINITY ? 0 : 1;
  }

 private:
  __device__ static float2 StatisticsOf(const Args& args, const Task& task, int r) {
    if (ThreadRow(r) >= task.rows) return {0, INFINITY};
    return args.statistics[task.lse_offset + ThreadRow(r)];
  }

  float2 statistics_[2];
};

}  // namespace kernelserve::attention::fmha::prefill
