// The decode kernel proper. A block of four warps streams one piece of keys and values through a
// ring in shared memory. With up to 16 rows, each warp takes a quarter of every step's keys; with
// more, the warps share out the rows instead, so the keys are still read once.
#pragma once

#include "kernels/ops/attention/sm90/decode_merge.cuh"
#include "kernels/ops/attention/sm90/decode_softmax.cuh"

namespace kernelserve::attention::decode {

// How many warps work on the same rows, each on its own keys: 4, 2 or 1.
__device__ inline int WarpsPerRow(const Tile& tile) {
  return tile.rows <= kWarpRows ? 4 : (tile.rows <= 2 * kWarpRows ? 2 : 1);
}

// Leaves each warp's result in shared.warps, once the block has synchronised.
template <typename T, int kDim, bool kAligned>
__device__ void AttendToPiece(const Params& p, const Strides& rows, const Item& item,
                              SharedFor<kDim, kAligned>& shared) {
  Loader<T, kDim> loader(p, rows, item);
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) loader.Issue(shared);

  const int warp = sm90::WarpIndex();
  const int sharing = WarpsPerRow(item.tile);
  WarpSoftmax<T, kDim, kAligned> softmax(p, item, warp / sharing * kWarpRows);
  for (int step = 0, first = item.first_key; first < item.end_key; ++step, first += kStepKeys) {
    sm90::WaitCopies<kStages - 2>();
    if constexpr (!kAligned) loader.Align(shared, step);
    __syncthreads();  // This step has landed, and every warp is done with the one before.
    loader.Issue(shared);
#pragma unroll 1
    for (int key = warp % sharing * kWarpKeys; key < kStepKeys; key += sharing * kWarpKeys) {
      softmax.Add(shared.KeyTile(step), shared.ValueTile(step), key, first + key);
    }
  }
  __syncthreads();
  softmax.Publish(shared, warp);
}

// Joins the warps' results, into the output if the piece is its tile's only one.
template <typename T, int kDim, bool kAligned>
__device__ void StorePiece(const Params& p, const Schedule& s, const Item& item,
                           const Shared<kDim>& shared) {
  constexpr int kParts = kDim / kPartialChannels;
  const int channel = static_cast<int>(threadIdx.x) % kParts * kPartialChannels;
  if (channel >= p.value_dim) return;
  const Tile& tile = item.tile;
  const int sharing = WarpsPerRow(tile);
  for (int row = static_cast<int>(threadIdx.x) / kParts; row < tile.rows;
       row += kThreads / kParts) {
    Partial<kAligned> total;
    for (int i = 0; i < sharing; ++i) {
      const int warp = row / kWarpRows * sharing + i;
      const float2 stats = shared.warps.stats[warp][row % kWarpRows];
      const float* values = shared.warps.values[warp][row % kWarpRows] + channel;
      total.Add({stats.x, stats.y, *reinterpret_cast<const float4*>(values)});
    }
    if (tile.splits == 1) {
      total.template Finish<T>(p, tile, Row::Of(p, tile, item.kv_head, row), channel);
    } else {
      total.Store(p, s, s.PartialRow(p, tile.first_partial + item.split, item.kv_head, row),
                  channel);
    }
  }
}

// As many as shared memory and registers allow.
template <int kDim>
inline constexpr int kBlocksPerProcessor = 256 / kDim;

// Persistent: each block takes items until none are left.
template <typename T, int kDim, bool kAligned>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor<kDim>)
    AttendToPieces(const Params p, const Schedule s, const Strides rows) {
  auto& shared = sm90::DynamicShared<SharedFor<kDim, kAligned>>();
  sm90::PdlLaunchDependents();
  sm90::PdlWait();
  const int items = s.counters->pieces * static_cast<int>(p.kv_heads);
  for (int index = static_cast<int>(blockIdx.x); index < items; index = shared.next_item) {
    const Item item = Item::At(p, s, index);
    AttendToPiece<T, kDim, kAligned>(p, rows, item, shared);
    int taken = 0;
    if (threadIdx.x == 0) taken = atomicAdd(&s.counters->taken, 1);
    __syncthreads();
    StorePiece<T, kDim, kAligned>(p, s, item, shared);
    if (threadIdx.x == 0) shared.next_item = static_cast<int>(gridDim.x) + taken;
    __syncthreads();
  }
}

}  // namespace kernelserve::attention::decode
