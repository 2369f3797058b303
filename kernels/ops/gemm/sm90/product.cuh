// The persistent, warp-specialised product. One thread picks tiles, two warps load them, and two
// warpgroups multiply and store. Its interchangeable parts are plain data:
//
//   Scheduler   kLookahead; Shared, with Init() and Close(); At(index), this block's tile of a work
//               item; Next(index, shared), the cluster's next item. Cluster i starts on item i.
//   Loader      Prefetch(); Load(warp, tile, layout, storage, cursor)
//   Multiplier  Choose(columns); With(choice, loop), which gives `loop` the MMAs of one k-block
//   Epilogue    Prefetch(patch); Apply(sums, patch), in place
//   Output      A consumer's stores, to the Output::Target that it is made from; see Writer
#pragma once

#include "kernels/backends/cuda/occupancy.h"
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/ops/gemm/sm90/loader.cuh"
#include "kernels/ops/gemm/sm90/main_loop.cuh"
#include "kernels/ops/gemm/sm90/writer.cuh"

namespace kernelserve::sm90::matmul {

inline constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;

struct NoEpilogue {
  __device__ void Prefetch(const Patch& /*patch*/) const {}
  __device__ void Apply(Sums& /*sums*/, const Patch& /*patch*/) const {}
};

template <typename Scheduler, typename Loader, typename Multiplier, typename Epilogue,
          typename Output = Writer<>>
struct Product {
  using Storage = SharedStorage<Scheduler>;
  using QueueCursor = RingCursor<Scheduler::kLookahead>;
  static_assert(sizeof(Storage) <= kMaxSharedBytes);

  Loader loader;
  typename Output::Target destination;
  StageLayout layout;
  int cluster_size;  // 1, 2 or 4.
  Multiplier multiplier;
  Scheduler scheduler;
  Epilogue epilogue;
  SectionCounters* counters = nullptr;

  // Each role reaches its own code before it waits for the barriers to be set up, so that their
  // instruction cache misses overlap.
  __device__ __forceinline__ void Schedule(Storage& shared) const {
    int index = blockIdx.x >> (cluster_size / 2);
    Tile tile = scheduler.At(index);
    ClusterWait();
    if (!ElectOne()) return;
    for (QueueCursor at;; tile = scheduler.At(index)) {
      shared.queue.Push(at, tile);
      if (tile.k_blocks == 0) return shared.scheduler.Close();
      shared.queue.WaitForRoom(at);
      index = scheduler.Next(index, shared.scheduler);
    }
  }

  __device__ __forceinline__ void Load(Storage& shared, int warp) const {
    QueueCursor next;
    StageCursor at;
    ClusterWait();
    for (Tile tile; Uniform((tile = shared.queue.Pop(next)).k_blocks) > 0;) {
      loader.Load(warp, tile, layout, shared, at);
    }
    // The block must not end while another may still signal its barriers.
#pragma unroll 1
    for (int stage = 0; stage < layout.count; ++stage, at.Advance(layout)) {
      shared.empty[at.stage].Wait(at.parity ^ 1);
    }
  }

  __device__ __forceinline__ void Consume(Storage& shared, int consumer) const {
    QueueCursor next;
    SectionClock clock(counters);
    MainLoop<Storage> loop(shared, layout, cluster_size, consumer, clock);
    Output writer(destination, shared.staging[consumer], consumer);
    Sums sums;
    Patch patch = {};
    int k_blocks = 0;
    int choice = 0;
    ClusterWait();
    // The first round has no tile. It fetches the code of the stores while the loads are in flight.
    for (bool last = false;;) {
      for (int block = 0; block < k_blocks || writer.pending();) {
        const int end = min(max(writer.NextStepAfter(k_blocks), block + 1), k_blocks);
        if (block < end) loop.template Run<Multiplier>(sums, choice, block, end);
        block = end;
        if (writer.pending()) writer.Step();
      }
      const Tile tile = last ? Tile{} : shared.queue.Pop(next);
      loop.Drain(sums, k_blocks > 0);
      if (last) break;
      epilogue.Apply(sums, patch);
      writer.Take(sums, patch);
      patch = Patch::Of(tile, consumer);
      k_blocks = Uniform(tile.k_blocks);
      choice = Uniform(multiplier.Choose(patch.columns));
      epilogue.Prefetch(patch);
      last = k_blocks == 0;
      if (last) writer.SpreadOver(shared.ring);
    }
    writer.Close();
    clock.Charge(Section::kEpilogue);
  }
};

template <typename P>
__global__ void __launch_bounds__(kThreads, 1) ProductKernel(const __grid_constant__ P product) {
  constexpr int kSchedulerWarp = kLoaderWarps;
  constexpr int kFirstConsumerWarp = kWarpgroupSize / kWarpSize;
  auto& shared = DynamicShared<typename P::Storage>();
  const int warp = WarpIndex();
  if (warp == 0) product.loader.Prefetch();
  if (warp == kSchedulerWarp) shared.scheduler.Init();
  if (warp >= kFirstConsumerWarp && ElectOne()) {
    shared.Init(warp - kFirstConsumerWarp, product.cluster_size);
  }
  ClusterArriveRelaxed();
  PdlLaunchDependents();
  PdlWait();

  if (const int warpgroup = WarpgroupIndex(); warpgroup == 0) {
    ShrinkRegisters<40>();
    if (warp == kSchedulerWarp) {
      product.Schedule(shared);
    } else if (warp < kLoaderWarps) {
      product.Load(shared, warp);
    } else {
      ClusterWait();
      if constexpr (requires { product.scheduler.ZeroPadding(); }) product.scheduler.ZeroPadding();
    }
  } else {
    GrowRegisters<232>();
    product.Consume(shared, warpgroup - 1);
  }
}

template <typename P>
int ResidentClusters(int cluster_size) {
  return gpu::ResidentClusters(reinterpret_cast<const void*>(ProductKernel<P>),
                               {cluster_size, kThreads, sizeof(typename P::Storage), cluster_size});
}

template <typename P>
Status LaunchProduct(P product, int64_t clusters, bool pdl, Stream* stream) {
  KS_RETURN_IF_ERROR(BindSectionCounters(product.counters));
  const gpu::Grid grid = {.blocks = clusters * product.cluster_size,
                          .threads = kThreads,
                          .shared_bytes = sizeof(typename P::Storage),
                          .cluster = product.cluster_size,
                          .pdl = pdl};
  return gpu::Launch(ProductKernel<P>, grid, stream, product);
}

}  // namespace kernelserve::sm90::matmul
