// A thread's share of an accumulator: two rows, eight apart, and two of every eight columns.
#pragma once

#include <numbers>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::attention::fmha {

inline constexpr int kWarpRows = 16;
inline constexpr int kQuad = 4;  // The lanes that share a row.

// Which of the thread's two rows element i is in, and its column past ThreadColumn().
__device__ constexpr int RowOf(int i) { return i / 2 % 2; }
__device__ constexpr int ColumnOf(int i) { return i / 4 * 8 + i % 2; }

__device__ inline int ThreadColumn() { return threadIdx.x % kQuad * 2; }

// The thread's row r within the task. The block's first warpgroup is the producer.
__device__ inline int ThreadRow(int r) {
  const int warp = (threadIdx.x - sm90::kWarpgroupSize) / sm90::kWarpSize;
  return warp * kWarpRows + sm90::LaneIndex() / kQuad + 8 * r;
}

using sm90::FastExp2;
using sm90::FastTanh;

__device__ inline float QuadMax(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0U, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0U, value, 2));
}

__device__ inline float QuadSum(float value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}

// Afterwards words[j] of the quad's lane i is what words[i] of its lane j was.
__device__ inline void TransposeQuad(uint32_t (&words)[kQuad]) {
#pragma unroll
  for (int bit = 1; bit < kQuad; bit *= 2) {
    const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if ((i & bit) != 0) continue;
      const uint32_t received = __shfl_xor_sync(~0U, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? received : words[i];
      words[i + bit] = upper ? words[i + bit] : received;
    }
  }
}

// Writes the first `columns`, rounded up to 8, of row r times `factor`, 16 bytes a thread. A factor
// of 0 writes zeros whatever the row holds. The whole warp must call it.
template <typename T, int kCount>
__device__ inline void StoreRow(const float (&values)[kCount], int r, float factor, T* row,
                                int columns) {
  const int own_column = threadIdx.x % kQuad * 8;
#pragma unroll
  for (int first = 0; first < kCount; first += 4 * kQuad) {
    uint32_t words[kQuad];
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      const int i = first + 4 * j + 2 * r;
      words[j] = factor == 0 ? 0 : gpu::Pack2<T>(values[i] * factor, values[i + 1] * factor);
    }
    TransposeQuad(words);
    if (ColumnOf(first) < columns - own_column) {
      *reinterpret_cast<uint4*>(row + own_column + ColumnOf(first)) = {words[0], words[1], words[2],
                                                                       words[3]};
    }
  }
}

// In the negative tail of silu and gelu, 1 + tanh(u) cancels. The tanh instruction's error is small
// beside ordinary activations, but not in a tile that has none.
//
// Whether the warp's tile seems to have no ordinary activation, from two scores of each thread. A
// score of 0 is padding, or hidden.
template <int kCount>
__device__ inline bool InTail(const float (&scores)[kCount], float scale) {
  constexpr float kTailBegins = -2;
  const auto faint = [&](float score) { return score * scale < kTailBegins || score == 0; };
  return __all_sync(~0U, faint(scores[0]) && faint(scores[kCount - 1]));
}

// This avoids the cancellation, and takes two special-function instructions in place of one.
__device__ inline float OnePlusTanh(float u) {
  return sm90::FastReciprocal(0.5F +
                              sm90::FastExp2(fmaf(u, -2 * std::numbers::log2e_v<float>, -1)));
}

}  // namespace kernelserve::attention::fmha
