// For loaders whose operands differ in kind.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/pipeline.cuh"

namespace kernelserve::sm90::matmul {

// One loader warp's walk through the stages of a tile.
template <typename Storage>
struct StageWalk {
  const Tile& tile;
  const StageLayout& layout;
  Storage& shared;
  StageCursor& at;

  // Calls fill(k-block, address in the stage, barrier) in the whole warp, once each stage is free.
  // It must arrive at the barrier exactly once.
  template <typename Fill>
  __device__ __forceinline__ void operator()(int stage_offset, Fill fill) const {
    const uint32_t ring = Uniform(SharedAddress(shared.ring) + stage_offset);
    const int end = Uniform(tile.first_k_block + tile.k_blocks);
#pragma unroll 1
    for (int block = Uniform(tile.first_k_block); block < end; ++block, at.Advance(layout)) {
      shared.empty[at.stage].Wait(at.parity ^ 1);
      fill(block, ring + at.stage * layout.bytes, shared.full[at.stage]);
      __syncwarp();
    }
  }
};

}  // namespace kernelserve::sm90::matmul
