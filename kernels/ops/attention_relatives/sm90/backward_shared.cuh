// The backward kernel's shared memory.
#pragma once

#include "kernels/ops/attention/sm90/prefill_shared.cuh"
#include "kernels/ops/attention_relatives/sm90/backward_tasks.cuh"

namespace kernelserve::relatives::backward {

inline constexpr int kConsumerWarps = kGroups * sm90::kWarpgroupSize / sm90::kWarpSize;
inline constexpr int kTaskSlots = 2;
using TaskCursor = sm90::RingCursor<kTaskSlots>;

template <Shape kShape>
struct Shared {
  using KeyTile = prefill::TokenTile<kTileKeys, kShape.channels>;
  using QueryTile = prefill::TokenTile<kShape.queries, kShape.channels>;
  using PairTile = prefill::TokenTile<kShape.queries, kTileKeys>;

  KeyTile k;
  KeyTile v;
  QueryTile q[kShape.stages];
  QueryTile d_out[kShape.stages];
  // The gradients of the scores, for this step and the one before. A warpgroup writes one chunk.
  PairTile ds[2];
  float dq[kConsumerWarps][kShape.sums() / kConsumerWarps];  // On its way to Args::sums.
  alignas(16) float statistics[kShape.stages][kShape.statistics()];
  Step steps[kShape.stages];
  Task tasks[kTaskSlots];

  sm90::Ring<1> key_ring;
  sm90::Ring<kShape.stages> step_ring;
  sm90::Ring<kTaskSlots> task_ring;

  __device__ void InitBarriers() {
    key_ring.Init(kConsumerWarps);
    step_ring.Init(kConsumerWarps);
    task_ring.Init(kConsumerWarps);
    sm90::FenceBarrierInit();
  }
};

}  // namespace kernelserve::relatives::backward
