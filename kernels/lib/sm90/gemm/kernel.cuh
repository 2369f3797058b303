// The Hopper GEMM, D = A·Bᵀ: a persistent, warp-specialised kernel on TMA and wgmma.
//
// A block has a multiprocessor to itself, and works through tiles of 128 rows of A by up to 256
// rows of B. Its twelve warps have these roles:
//
//   warps   role       does
//   0, 1    producer   Loads A (warp 0) or B (warp 1) into the stages, one k-block at a time
//   2       scheduler  Picks the block's next tile, and puts it in the tile queue
//   3       spare      Zeroes the padding of a grouped GEMM's output, or else exits
//   4-11    consumer   Two warpgroups. Each multiplies 64 rows of A by B, and stores the results
//
// They meet at these barriers:
//
//   barrier             is signalled by                    and awaited by
//   queue.ring.full     the scheduler                      the producers and consumers
//   queue.ring.empty    each producer and consumer warp    the scheduler
//   full_barriers[s]    both producers, and their bytes    the consumers
//   empty_barriers[s]   each consumer warp of the cluster  the producers
//
// An operator assembles its kernel from five parts, which are plain data in the kernel's arguments:
//
//   Scheduler (scheduler.cuh)  At(index) gives this block's tile of a work item, and Next(index,
//                              shared) the cluster's next item. Cluster i starts on item i. It runs
//                              up to kLookahead tiles ahead, and keeps its state in a Shared
//   Loader (loader.cuh)        Prefetch() fetches descriptors, and Load(warp, tile, ...) fills the
//                              stages with all of a tile's k-blocks
//   MmaDispatcher (mma.cuh)    MmaIndex(columns) numbers the wgmma shape that fits a tile, and
//                              DispatchMma(index, loop) runs `loop` with that shape's MMAs
//   Epilogue (epilogue.cuh)    Prefetch(wg_tile) runs before a tile, and Apply(accum, wg_tile)
//                              changes its accumulators in place
//   Store (epilogue.cuh)       Begin(accum, wg_tile) copies the results out of the accumulators.
//                              While it is pending(), each Step() writes some of them to its
//                              Target. It may have a Prefetch(wg_tile) too, and load in further
//                              steps
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/backends/cuda/occupancy.h"
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/sm90/gemm/work_tile.h"
#include "kernels/lib/sm90/section_clock.cuh"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::sm90::gemm {

inline constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
inline constexpr int kProducerWarps = 2;
inline constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;

// Shared memory and the pipeline ------------------------------------------------------------------

// A subtile is 64 x 64 16-bit values under the 128-byte swizzle. It is one consumer's part of a
// k-block of A, and also the unit in which the epilogue works.
inline constexpr int kSubtile = 64;
inline constexpr int kSubtileBytes = kSubtile * kRowBytes;
// A deep stage holds several k-blocks of B, which are called panels and lie this far apart.
inline constexpr int kPanelBytes = kSubtileBytes;
inline constexpr int kStagesBytes = 210 << 10;
inline constexpr int kMaxStages = 16;

// A stage holds one k-block of A, and then one of B. Narrower tiles get more stages.
struct StageLayout {
  int a_bytes;
  int bytes;
  int count;

  static StageLayout For(int a_rows, int b_rows) {
    const int a_bytes = RoundUp(a_rows, 8) * kRowBytes;
    const int bytes = a_bytes + RoundUp(b_rows, 8) * kRowBytes;
    return {a_bytes, bytes, std::min(kStagesBytes / bytes, kMaxStages)};
  }
};

// A warp's place in the circle of stages. The parity is that of the barriers' phase in this lap.
struct PipelineState {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void Advance(const StageLayout& layout) {
    if (++stage == layout.count) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// Hands tiles from the scheduler to each producer and consumer warp.
template <int kDepth>
struct TileQueue {
  using Cursor = RingCursor<kDepth>;

  Ring<kDepth> ring;
  WorkTile tiles[kDepth];

  __device__ void Init() { ring.Init(kProducerWarps + kConsumerWarps); }

  __device__ void WaitForRoom(Cursor at) { ring.empty[at.stage].Wait(at.parity ^ 1); }

  __device__ void Push(Cursor& at, const WorkTile& tile) {
    tiles[at.stage] = tile;
    ring.full[at.stage].Arrive();
    at.Advance();
  }

  // Called by a whole warp.
  __device__ WorkTile Pop(Cursor& at) {
    ring.WaitFull(at);
    const WorkTile tile = tiles[at.stage];
    __syncwarp();
    if (LaneIndex() == 0) ring.Release(at);
    at.Advance();
    return tile;
  }
};

template <typename Scheduler>
struct SharedStorage {
  // An MMA may read rows that were not loaded, even past the end of the stages. They only reach
  // accumulators that are never stored.
  uint8_t stages[kStagesBytes];
  uint8_t staging[kConsumers][kSubtileBytes];  // Results wait here for a TMA store.
  Barrier full_barriers[kMaxStages];
  Barrier empty_barriers[kMaxStages];
  TileQueue<Scheduler::kLookahead> queue;
  typename Scheduler::Shared scheduler;

  // A thread sets up barriers one at a time, so one thread of each consumer warp takes a share.
  __device__ void Init(int consumer_warp, int cluster_size) {
#pragma unroll
    for (int i = 0; i < kMaxStages / kConsumerWarps; ++i) {
      full_barriers[i * kConsumerWarps + consumer_warp].Init(kProducerWarps);
      // A multicast overwrites the stage in every block, so all must have released it.
      empty_barriers[i * kConsumerWarps + consumer_warp].Init(kConsumerWarps * cluster_size);
    }
    if (consumer_warp == 0) queue.Init();
    FenceBarrierInit();
  }
};

// The main loop -----------------------------------------------------------------------------------

// A consumer thread's share of the widest tile, in the order that wgmma.cuh describes.
inline constexpr int kAccumulators = kMaxWidth / 2;
using Accumulators = float[kAccumulators];

// The part of a tile that one consumer computes.
struct WarpgroupTile {
  int matrix;
  int row;
  int column;
  int rows;
  int columns;  // 0 if there is nothing to do.

  __device__ static WarpgroupTile Of(const WorkTile& tile, int consumer) {
    const int rows = min(tile.rows - consumer * kConsumerRows, kConsumerRows);
    return {tile.out_matrix, tile.row + consumer * kConsumerRows, tile.column, rows,
            rows > 0 ? tile.columns : 0};
  }

  // The same, from this thread's first accumulator in a subtile on. The counts may go negative.
  __device__ WarpgroupTile ForThread(int subtile) const {
    const int down = threadIdx.x % kWarpgroupSize / kWarpSize * 16 + LaneIndex() / 4;
    const int across = subtile * kSubtile + LaneIndex() % 4 * 2;
    return {matrix, row + down, column + across, rows - down, columns - across};
  }

  // Where a thread's accumulator i lies, counted from its first.
  __device__ static constexpr int RowOf(int i) { return i / 2 % 2 * 8; }
  __device__ static constexpr int ColumnOf(int i) { return i / 4 * 8 + i % 2; }
  __device__ bool Holds(int i) const { return RowOf(i) < rows && ColumnOf(i) < columns; }
};

// A consumer's walk along k. It waits for a stage, starts that stage's MMAs, and releases the stage
// before, so the tensor cores always have one k-block to work on.
template <typename Storage>
class MainLoop {
 public:
  __device__ MainLoop(Storage& shared, const StageLayout& layout, int cluster_size, int consumer,
                      SectionClock& clock)
      : clock_(clock),
        shared_(shared),
        layout_(layout),
        a_offset_(consumer * kSubtileBytes),
        releases_(LaneIndex() < cluster_size) {}

  // Starts a tile's k-blocks from `begin` to `end`, and leaves the last one running.
  template <typename MmaDispatcher>
  __device__ __forceinline__ void Run(Accumulators& accum, int mma_index, int begin, int end) {
    clock_.Charge(Section::kEpilogue);
    auto loop = [&](auto mma) __attribute__((always_inline)) {
      int block = begin;
#pragma unroll 1
      do {
        const uint32_t stage = SharedAddress(shared_.stages) + state_.stage * layout_.bytes;
        shared_.full_barriers[state_.stage].Wait(state_.parity);
        clock_.Charge(Section::kLoad);
        mma(accum, stage + a_offset_, stage + layout_.a_bytes, /*accumulate=*/block > 0);
        MmaWait<1>();
        if (block > 0) Release();
        busy_stage_ = state_.stage;
        state_.Advance(layout_);
        clock_.Charge(Section::kMma);
      } while (++block < end);
    };
    MmaDispatcher::DispatchMma(mma_index, loop);
  }

  // Waits for the last k-block, after which the accumulators may be read.
  __device__ __forceinline__ void Drain(Accumulators& accum, bool holds_stage) {
    clock_.Charge(Section::kEpilogue);
    MmaWait<0>();
    KeepInRegisters(accum);
    clock_.Charge(Section::kMma);
    if (holds_stage) Release();
  }

 private:
  __device__ void Release() const {
    if (releases_) shared_.empty_barriers[busy_stage_].ArriveAt(LaneIndex());
  }

  SectionClock& clock_;
  Storage& shared_;
  const StageLayout& layout_;
  uint32_t a_offset_;
  bool releases_;  // Lane r of each warp signals block r of the cluster.
  PipelineState state_;
  int busy_stage_ = 0;
};

// The roles ---------------------------------------------------------------------------------------

// Each role reaches its own code before its ClusterWait for the barriers to be set up, so that the
// roles' instruction cache misses overlap.
template <typename Scheduler, typename Loader, typename MmaDispatcher, typename Epilogue,
          typename Store>
struct Gemm {
  using Storage = SharedStorage<Scheduler>;
  using QueueCursor = RingCursor<Scheduler::kLookahead>;
  static_assert(sizeof(Storage) <= kMaxSharedBytes);

  Loader loader;
  typename Store::Target destination;
  StageLayout layout;
  int cluster_size;  // 1, 2 or 4.
  MmaDispatcher dispatcher;
  Scheduler scheduler;
  Epilogue epilogue;
  SectionCounters* counters = nullptr;  // For profiling.

  // Ends by pushing a tile without k-blocks, which stops the other roles.
  __device__ __forceinline__ void Schedule(Storage& shared) const {
    int index = blockIdx.x >> (cluster_size / 2);  // The cluster's number.
    WorkTile tile = scheduler.At(index);
    ClusterWait();
    if (!ElectOne()) return;
    for (QueueCursor at;; tile = scheduler.At(index)) {
      shared.queue.Push(at, tile);
      if (tile.k_blocks == 0) return shared.scheduler.Close();
      shared.queue.WaitForRoom(at);
      index = scheduler.Next(index, shared.scheduler);
    }
  }

  // For each k-block, the loader waits at a stage's empty barrier, and then starts copies that
  // complete its full barrier.
  __device__ __forceinline__ void Produce(Storage& shared, int warp) const {
    QueueCursor next;
    PipelineState state;
    ClusterWait();
    for (WorkTile tile; WarpUniform((tile = shared.queue.Pop(next)).k_blocks) > 0;) {
      loader.Load(warp, tile, layout, shared, state);
    }
    // The block must not end while another may still signal its barriers.
#pragma unroll 1
    for (int stage = 0; stage < layout.count; ++stage, state.Advance(layout)) {
      shared.empty_barriers[state.stage].Wait(state.parity ^ 1);
    }
  }

  // Each round multiplies one tile, and stores the tile before it in the gaps between k-blocks. The
  // last round only stores. The first has no tile at all: it brings the stores' code into the
  // instruction cache while the first loads are in flight.
  __device__ __forceinline__ void Consume(Storage& shared, int consumer) const {
    QueueCursor next;
    SectionClock clock(counters);
    MainLoop<Storage> loop(shared, layout, cluster_size, consumer, clock);
    Store store(destination, shared.staging[consumer], consumer);
    Accumulators accum;
    WarpgroupTile wg_tile = {};
    int k_blocks = 0;
    int mma_index = 0;
    ClusterWait();
    for (bool last = false;;) {
      for (int block = 0; block < k_blocks || store.pending();) {
        const int end = min(max(store.NextStepAfter(k_blocks), block + 1), k_blocks);
        if (block < end) loop.template Run<MmaDispatcher>(accum, mma_index, block, end);
        block = end;
        if (store.pending()) store.Step();
      }

      // The next tile is fetched while this one's last MMAs run.
      const WorkTile tile = last ? WorkTile{} : shared.queue.Pop(next);
      loop.Drain(accum, k_blocks > 0);
      if (last) break;
      epilogue.Apply(accum, wg_tile);
      store.Begin(accum, wg_tile);

      wg_tile = WarpgroupTile::Of(tile, consumer);
      k_blocks = WarpUniform(tile.k_blocks);
      mma_index = WarpUniform(dispatcher.MmaIndex(wg_tile.columns));
      epilogue.Prefetch(wg_tile);
      if constexpr (requires { store.Prefetch(wg_tile); }) store.Prefetch(wg_tile);
      last = k_blocks == 0;
      // No load follows the last tile, so its results can wait in the stages.
      if (last) store.StageInPipelineBuffers(shared.stages);
    }
    store.Close();
    clock.Charge(Section::kEpilogue);
  }
};

// The kernel --------------------------------------------------------------------------------------

template <typename G>
__global__ void __launch_bounds__(kThreads, 1)
    PersistentGemmKernel(const __grid_constant__ G gemm) {
  constexpr int kSchedulerWarp = kProducerWarps;
  constexpr int kFirstConsumerWarp = kWarpgroupSize / kWarpSize;
  auto& shared = DynamicShared<typename G::Storage>();
  const int warp = WarpIndex();

  // The set-up reads no tensor, so it overlaps the kernel before this one.
  if (warp == 0) gemm.loader.Prefetch();
  if (warp == kSchedulerWarp) shared.scheduler.Init();
  if (warp >= kFirstConsumerWarp && ElectOne()) {
    shared.Init(warp - kFirstConsumerWarp, gemm.cluster_size);
  }
  ClusterArriveRelaxed();
  PdlLaunchDependents();
  PdlWait();

  // The first warpgroup gives most of its registers to the consumers.
  if (const int warpgroup = WarpgroupIndex(); warpgroup == 0) {
    ShrinkRegisters<40>();
    if (warp == kSchedulerWarp) {
      gemm.Schedule(shared);
    } else if (warp < kProducerWarps) {
      gemm.Produce(shared, warp);
    } else {
      ClusterWait();
      if constexpr (requires { gemm.scheduler.ZeroPadding(); }) gemm.scheduler.ZeroPadding();
    }
  } else {
    GrowRegisters<232>();
    gemm.Consume(shared, warpgroup - 1);
  }
}

// How many clusters of this size the device runs at once.
template <typename G>
int ResidentClusters(int cluster_size) {
  return gpu::ResidentClusters(reinterpret_cast<const void*>(PersistentGemmKernel<G>),
                               {cluster_size, kThreads, sizeof(typename G::Storage), cluster_size});
}

template <typename G>
Status LaunchGemm(G gemm, int64_t clusters, bool pdl, Stream* stream) {
  KS_RETURN_IF_ERROR(BindSectionCounters(gemm.counters));
  const gpu::Grid grid = {.blocks = clusters * gemm.cluster_size,
                          .threads = kThreads,
                          .shared_bytes = sizeof(typename G::Storage),
                          .cluster = gemm.cluster_size,
                          .pdl = pdl};
  return gpu::Launch(PersistentGemmKernel<G>, grid, stream, gemm);
}

}  // namespace kernelserve::sm90::gemm
