// The persistent, warp-specialised product. One thread picks tiles, one loads them, and two
// warpgroups multiply and store. Its interchangeable parts are plain data:
//
//   Scheduler   kLookahead; Shared, with Init(); At(index), this block's tile of a cluster's work
//               item; Next(index, shared), the cluster's next item. Item i starts on cluster i.
//   Loader      Prefetch(); Load(tile, layout, storage, cursor)
//   Multiplier  Multiply(sums, stage, columns)
//   Epilogue    Apply(sums, patch), in place
#pragma once

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/ops/gemm/sm90/loader.cuh"
#include "kernels/ops/gemm/sm90/writer.cuh"

namespace kernelserve::sm90::matmul {

inline constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;

struct NoEpilogue {
  __device__ void Apply(Sums& /*sums*/, const Patch& /*patch*/) const {}
};

template <typename Scheduler, typename Loader, typename Multiplier, typename Epilogue>
struct Product {
  using Storage = SharedStorage<Scheduler>;
  using QueueCursor = RingCursor<Scheduler::kLookahead>;
  static_assert(sizeof(Storage) <= kMaxSharedBytes);

  Loader loader;
  Destination destination;
  StageLayout layout;
  int cluster_size;
  Multiplier multiplier;
  Scheduler scheduler;
  Epilogue epilogue;

  __device__ int FirstIndex() const { return blockIdx.x >> (cluster_size - 1); }

  __device__ __forceinline__ void Schedule(Storage& shared, Tile tile) const {
    QueueCursor at;
    for (int index = FirstIndex();; tile = scheduler.At(index)) {
      shared.queue.Push(at, tile);
      if (tile.k_blocks == 0) return;
      shared.queue.WaitForRoom(at);
      index = scheduler.Next(index, shared.scheduler);
    }
  }

  __device__ __forceinline__ void Load(Storage& shared) const {
    QueueCursor next;
    StageCursor at;
    for (Tile tile; (tile = shared.queue.Pop(next)).k_blocks > 0;) {
      loader.Load(tile, layout, shared, at);
    }
  }

  __device__ __forceinline__ void Consume(Storage& shared, int consumer) const {
    QueueCursor next;
    StageCursor at;
    Writer writer(destination, shared.staging[consumer], consumer);
    Sums sums;
    while (true) {
      const Tile tile = shared.queue.PopAsWarp(next);
      const Patch patch = Patch::Of(tile, consumer);
      const int k_blocks = Uniform(tile.k_blocks);
      const int columns = Uniform(patch.columns);
      int busy_stage = 0;
#pragma unroll 1
      for (int block = 0; block < k_blocks; ++block, at.Advance(layout)) {
        const uint32_t stage = SharedAddress(shared.ring) + at.stage * layout.bytes;
        shared.full[at.stage].Wait(at.parity);
        if (columns > 0) {
          multiplier.Multiply(
              sums, {stage + consumer * kSquareBytes, stage + layout.left_bytes, block > 0},
              columns);
        }
        MmaWait<1>();
        if (block > 0) Release(shared, busy_stage);
        busy_stage = at.stage;
        if (writer.pending()) writer.Step();
      }
      MmaWait<0>();
      KeepInRegisters(sums);
      if (k_blocks > 0) Release(shared, busy_stage);
      while (writer.pending()) writer.Step();
      if (k_blocks == 0) break;
      epilogue.Apply(sums, patch);
      writer.Take(sums, patch);
    }
    writer.Close();
  }

 private:
  __device__ static int Uniform(int value) { return __shfl_sync(~0U, value, 0); }

  __device__ void Release(Storage& shared, int stage) const {
    if (LaneIndex() < cluster_size) shared.empty[stage].ArriveAt(LaneIndex());
  }
};

template <typename P>
__global__ void __launch_bounds__(kThreads, 1) ProductKernel(const __grid_constant__ P product) {
  constexpr int kLoaderWarp = 0;
  constexpr int kSchedulerWarp = 1;
  constexpr int kSetupWarp = 2;
  auto& shared = DynamicShared<typename P::Storage>();
  const int warp = WarpIndex();
  Tile first;
  if (warp == kLoaderWarp) product.loader.Prefetch();
  if (warp == kSetupWarp) shared.Init(product.cluster_size);
  WaitForEarlierKernel();
  LetNextKernelStart();
  if (warp == kSchedulerWarp) first = product.scheduler.At(product.FirstIndex());
  __syncthreads();
  if (product.cluster_size > 1) ClusterSyncRelaxed();

  if (const int warpgroup = WarpgroupIndex(); warpgroup == 0) {
    ShrinkRegisters<40>();
    if (warp == kLoaderWarp && ElectOne()) product.Load(shared);
    if (warp == kSchedulerWarp && ElectOne()) product.Schedule(shared, first);
    __syncwarp();
  } else {
    GrowRegisters<232>();
    product.Consume(shared, warpgroup - 1);
  }
  // A block must not end while the other may still signal its barriers.
  if (product.cluster_size > 1) ClusterSyncRelaxed();
}

template <typename P>
Status LaunchProduct(const P& product, int64_t clusters, bool early_start, Stream* stream) {
  return gpu::Launch(ProductKernel<P>,
                     {.blocks = clusters * product.cluster_size,
                      .threads = kThreads,
                      .shared_bytes = sizeof(typename P::Storage),
                      .cluster = product.cluster_size,
                      .early_start = early_start},
                     stream, product);
}

}  // namespace kernelserve::sm90::matmul
