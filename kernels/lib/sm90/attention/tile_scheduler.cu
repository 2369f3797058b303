// Orders sequences of unequal lengths, so that a persistent kernel ends on its shortest tasks.
#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/sm90/attention/tile_scheduler.h"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::attention::fmha {
namespace {

constexpr int kThreads = 256;

struct Extent {
  int keys;
  int tiles;
};

// Sorts each run of kThreads sequences by counting, which also sums the tiles ahead of each.
__device__ void OrderSequences(const Params& p, const TileSchedule& schedule, int tile_rows) {
  __shared__ Extent extents[kThreads];
  // Only offsets that decrease can give more tiles than the host's bound.
  const auto bounded = [&](int64_t tiles) {
    return static_cast<int>(Clamp(tiles, 0, schedule.tiles));
  };
  const int me = threadIdx.x;
  int64_t total = 0;
  for (int first = 0; first < p.batch; first += kThreads) {
    const int count = min(kThreads, static_cast<int>(p.batch) - first);
    const Sequence s = ResolveSequence(p, first + min(me, count - 1));
    extents[me] = {static_cast<int>(s.keys),
                   (static_cast<int>(s.queries) + tile_rows - 1) / tile_rows};
    __syncthreads();
    int rank = 0;
    int64_t first_tile = total;
    for (int other = 0; other < count; ++other) {
      const Extent extent = extents[other];
      if (extent.keys > s.keys || (extent.keys == s.keys && other < me)) {
        ++rank;
        first_tile += extent.tiles;
      }
      total += extent.tiles;
    }
    if (me < count) schedule.order[first + rank] = {first + me, bounded(first_tile)};
    __syncthreads();
  }
  if (me == 0) {
    schedule.order[p.batch] = {0, bounded(total)};
    *schedule.claimed = 0;
  }
}

__global__ void __launch_bounds__(kThreads)
    OrderAndCheck(const Params checked, const Results results, const Params p,
                  const TileSchedule schedule, int tile_rows) {
  sm90::PdlWait();  // First, since the next kernel waits only for what this one writes.
  sm90::PdlLaunchDependents();
  if (blockIdx.x == gridDim.x - 1) OrderSequences(p, schedule, tile_rows);
  CheckAndPad(checked, results);
}

}  // namespace

Status LaunchOrdering(const Params& checked, const Results& results, const Params& p,
                      const TileSchedule& schedule, int tile_rows, Stream* stream) {
  const int64_t checking_blocks = CeilDiv(CheckAndPadThreads(checked), kThreads);
  return gpu::Launch(OrderAndCheck,
                     {.blocks = checking_blocks + 1, .threads = kThreads, .pdl = true}, stream,
                     checked, results, p, schedule, tile_rows);
}

}  // namespace kernelserve::attention::fmha
