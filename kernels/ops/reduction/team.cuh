// What the GPU kernels of the jobs share.
#pragma once

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/reduction/statistic.h"

namespace kernelserve::reduction {

using gpu::kPack;
using gpu::Pack;

inline constexpr int kMaxTeam = 512;
// The packs that a thread loads before it waits for any.
inline constexpr int kHeld = 4;
inline constexpr int kPerThread = kHeld * kPack;

// How a job's lines are shared out.
struct Cut {
  int team = 1;               // Threads on one piece: a power of two. Neighbours, on a dense line.
  int64_t pieces = 0;         // Of each line.
  int64_t piece_length = 0;   // For dense lines. The pieces of other lines interleave.
  bool whole = false;         // A piece is a whole group, so it publishes at once.
  bool fused = false;         // And it maps its elements too, from registers.
  bool typed = false;         // For the kernels of typed.cuh.
  bool combed = false;        // They then read combs, and not packs.
  bool only_maps = false;     // With the Norms that were published.
  bool last_use = false;      // Nothing in the job reads x again.
  bool merges_early = false;  // See Grid::pdl.
  Partial* partials = nullptr;
};

// Larger, in one instruction where there is one.
__device__ inline float FastLarger(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return Larger(a, b);
#endif
}

// Every thread of the team gets the sum or the maximum. Every thread of the block must call.
__device__ inline float TeamReduce(float value, int team, bool max) {
  constexpr int kLanes = 32;
  __shared__ float of_lanes[kMaxTeam / kLanes];
  const auto shuffle = [&](int lanes, int most_lanes) {
#pragma unroll
    for (int distance = most_lanes / 2; distance > 0; distance /= 2) {
      const float other = gpu::ShuffleXor<kLanes>(value, distance);
      if (distance < lanes) value = max ? FastLarger(value, other) : value + other;
    }
  };
  shuffle(team, kLanes);
  if (team <= kLanes) return value;
  const int thread = static_cast<int>(threadIdx.x);
  const int parts = team / kLanes;
  __syncthreads();
  if (thread % kLanes == 0) of_lanes[thread / kLanes] = value;
  __syncthreads();
  value = of_lanes[(thread / kLanes & -parts) + (thread & (parts - 1))];
  shuffle(parts, kMaxTeam / kLanes);
  return value;
}

// Moments that are merged from pieces are those of x minus its group's first element. The pieces'
// means are then small, so that their differences keep all their digits.
__device__ inline int64_t PivotIndex(const Job& job, int64_t group) {
  return group / job.view.inner * job.view.length * job.view.inner + group % job.view.inner;
}

__device__ inline float Pivot(const Job& job, int64_t group) {
  return gpu::LoadFloat(job.x.data, job.x.dtype, PivotIndex(job, group));
}

__device__ inline void PublishMerged(const Job& job, int64_t group, Partial total) {
  if (job.statistic == Statistic::kMoments && total.count > 0) total.center += Pivot(job, group);
  Publish<gpu::DeviceElements>(job, group, total);
}

__device__ inline Pack LoadPack(const Array& array, int64_t first, int count) {
  return gpu::LoadPack(array.data, array.dtype, first, count);
}

__device__ inline void Subtract(const Job& job, int64_t first, int count, Pack& pack) {
  if (!job.subtracted.present()) return;
  const Pack other = LoadPack(job.subtracted, first, count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack.values[i] -= other.values[i];
}

// Applies the weight and the bias of the positions from `position` on, and stores the pack.
__device__ inline void StoreMapped(const Job& job, int64_t first, int64_t position, int count,
                                   Pack pack) {
  if (!job.affine_by_group) {
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      const Array& factor = turn == 0 ? job.weight : job.bias;
      if (!factor.present()) continue;
      const Pack other = LoadPack(factor, position, count);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        pack.values[i] =
            turn == 0 ? pack.values[i] * other.values[i] : pack.values[i] + other.values[i];
      }
    }
  }
  gpu::StorePack(job.mapped.data, job.mapped.dtype, first, count, pack);
}

}  // namespace kernelserve::reduction
