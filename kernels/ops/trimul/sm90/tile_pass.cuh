// The frame that the first and last pass share: consumer warpgroups that each take their own tiles,
// and one more warpgroup of producers, which feed them weights and normalise x.
#pragma once

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/ops/trimul/sm90/input_norm.cuh"
#include "kernels/ops/trimul/sm90/weight_ring.cuh"

namespace kernelserve::trimul {

template <int kConsumers, int kWeightStages, int kProducerRegisters>
struct TilePass {
  static constexpr int kGroups = kConsumers;
  static constexpr int kThreads = (kGroups + 1) * sm90::kWarpgroupSize;
  using Ring = WeightRing<kWeightStages>;
  using Weights = WeightReader<kWeightStages>;

  // Plans the grid and the weights, which are the packed bytes from `begin` to `end`. Where they
  // stream, each group starts `lag` stages after the one before it.
  template <typename Shared>
  static gpu::Grid Plan(const Context& context, int tiles, int begin, int end, int lag,
                        WeightSource& source) {
    static_assert(sizeof(Shared) <= sm90::kMaxSharedBytes);
    const int stages = (end - begin) / kStageBytes;
    const bool streams = stages > kWeightStages;
    const int blocks = std::min(context.processors, tiles);
    const int turns = CeilDiv(tiles, blocks);  // The most tiles of any block.
    int total = stages;
    for (int group = 0; streams && group < std::min(kGroups, turns); ++group) {
      total = std::max(total, group * lag + CeilDiv(turns - group, kGroups) * stages);
    }
    source = {static_cast<const std::byte*>(context.packed) + begin,
              stages,
              streams ? lag : 0,
              total,
              context.layout.tables(context.packed),
              sizeof(Shared::tables)};
    return {.blocks = blocks, .threads = kThreads, .shared_bytes = sizeof(Shared)};
  }

  // Tiles go round the blocks first, so that a last, partial round is spread over all of them.
  __device__ static int TileIndex(int group, int round) {
    return (round * kGroups + group) * gridDim.x + blockIdx.x;
  }

  // Calls body(index, round) on each of a group's tiles. The next kernel starts only at the last,
  // since the prefetch of its code would hold up this kernel's first instruction fetches.
  template <typename Body>
  __device__ static void ForEachTile(const Tiling& tiling, int group, Weights& weights, Body body) {
    weights.Begin(group);
    for (int round = 0; TileIndex(group, round) < tiling.tiles; ++round) {
      weights.BeginTile();
      if (TileIndex(group, round + 1) >= tiling.tiles) sm90::PdlLaunchDependents();
      body(TileIndex(group, round), round);
    }
    weights.End();
  }

  // normalize(warp, warps) runs on the producer warps, and work(group) on each consumer warpgroup.
  // `shared` has a `ring` and `tables`; its other barriers must have been initialised. Both wait
  // for the earlier kernel themselves.
  template <typename Shared, typename Normalize, typename Work>
  __device__ static void Run(Shared& shared, const WeightSource& source, Normalize normalize,
                             Work work) {
    if (threadIdx.x == 0) shared.ring.Init(kGroups);
    sm90::FenceBarrierInit();
    __syncthreads();
    const int group = sm90::WarpgroupIndex();
    if (group == kGroups) {
      if constexpr (kTradesRegisters) sm90::ShrinkRegisters<kProducerRegisters>();
      const int warp = sm90::WarpIndex() % 4;
      // The weights were packed before the first pass began, so they need not wait.
      if (warp == 3 && sm90::LaneIndex() == 0) shared.ring.Feed(source, &shared.tables);
      __syncwarp();
      // Streaming weights keep the last warp busy to the end.
      const int warps = source.stages > kWeightStages ? 3 : 4;
      if (warp < warps) normalize(warp, warps);
    } else {
      if constexpr (kTradesRegisters) sm90::GrowRegisters<kConsumerRegisters>();
      work(group);
    }
  }

 private:
  // Registers come in eights, and a thread can address 255.
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kGroups + 1) - kProducerRegisters) / kGroups / 8 * 8;
  static constexpr bool kTradesRegisters =
      kLaunchRegisters < 256 && kProducerRegisters < kLaunchRegisters;
};

}  // namespace kernelserve::trimul
