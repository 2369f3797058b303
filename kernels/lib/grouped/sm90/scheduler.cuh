// The Hopper GEMM's Scheduler for groups. Its operand A is w, and B is x.
//
// An expert's rows are cut into tiles of equal width. Tiles of different experts differ in cost, so
// each cluster claims its next from a counter. No result depends on who computes it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/padding.cuh"
#include "kernels/lib/sm90/gemm/work_tile.h"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::sm90::gemm {

// Passes one number at a time from the first block of a cluster to the second.
class ClusterChannel {
 public:
  // Called by the whole warp that will use it.
  __device__ void Init() {
    parity_ = 0;
    if (ElectOne()) ring_.Init(1);
    FenceBarrierInit();
    __syncwarp();
  }

  __device__ void Send(int value) {
    ring_.empty[0].Wait(parity_ ^= 1);
    asm volatile(
        "{ .reg .b32 slot, done; mapa.shared::cluster.u32 slot, %0, 1;"
        "  mapa.shared::cluster.u32 done, %1, 1;"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %2, [done]; }" ::"r"(
            SharedAddress(&value_)),
        "r"(ring_.full[0].address()), "r"(value)
        : "memory");
  }

  __device__ int Receive() {
    ring_.full[0].ArriveExpecting(sizeof(value_));
    ring_.full[0].Wait(parity_);
    parity_ ^= 1;
    const int value = value_;
    ring_.empty[0].ArriveAt(0);
    return value;
  }

  // The sender's block must outlive the last receipt.
  __device__ void Close() {
    if (ClusterRank() == 0) ring_.empty[0].Wait(parity_ ^ 1);
  }

 private:
  Ring<1> ring_;
  uint32_t parity_;
  int value_;
};

struct GroupedScheduler {
  static constexpr int kLookahead = 1;  // Work claimed early cannot go to an idle cluster.
  using Shared = ClusterChannel;

  grouped::GroupTable table;  // Its tile_rows is the greatest width.
  int n;
  uint32_t grid_rows;
  uint32_t band;
  int k_blocks;
  int clusters;
  bool paired;  // The two blocks share x.

  __device__ int Next(int /*index*/, ClusterChannel& channel) const {
    if (paired && ClusterRank() == 1) return channel.Receive();
    const int next = clusters + atomicAdd(table.counter(), 1);
    if (paired) channel.Send(next);
    return next;
  }

  // All but an expert's last tile have a multiple of kStep columns, as the greatest width must.
  template <int kStep = kWidthStep>
  __device__ __forceinline__ WorkTile At(int index) const {
    const uint32_t row_tile = index / grid_rows;
    if (row_tile >= table.tiles()) return {};
    const int group = table.Find(row_tile).group;
    const grouped::GroupStart start = table.starts[group];
    const uint32_t tiles = table.starts[group + 1].tile - start.tile;
    const uint32_t size = table.starts[group + 1].row - start.row;
    const TileCoord coord = Rasterize(index - start.tile * grid_rows, grid_rows, tiles, band);
    // The first `wider` tiles take one more step than the others.
    const uint32_t steps = CeilDiv(size, kStep);
    const int each = steps / tiles;
    const int wider = steps - each * tiles;
    const int offset = (coord.column * each + min(coord.column, wider)) * kStep;
    const int row = (paired ? 2 * coord.row + ClusterRank() : coord.row) * kTileRows;
    return {
        .row = row,
        .column = static_cast<int>(start.row) + offset,
        .rows = max(min(n - row, kTileRows), 0),
        .columns = min((each + (coord.column < wider)) * kStep, static_cast<int>(size) - offset),
        .a_matrix = group,
        .k_blocks = k_blocks};
  }
};

// For an output whose rows after the last expert's must be zeros.
struct PaddedScheduler : GroupedScheduler {
  grouped::Padding padding;

  // Called by the spare warp of each block, beside the GEMM.
  __device__ void ZeroPadding() const {
    padding.Zero(table, blockIdx.x * kWarpSize + LaneIndex(), gridDim.x * kWarpSize);
  }
};

// The host's side of GroupedScheduler: how many tiles there can be, and who works on them.
struct GroupedGrid {
  grouped::Params params;
  int width;  // The greatest of a tile; a multiple of kWidthStep.
  bool paired;
  int sms;

  // Narrower tiles leave room for more or deeper stages. Only the mean size of an expert is known
  // here, and a popular one is larger.
  static int WidthFor(const grouped::Params& params) {
    const int64_t mean = params.rows / std::max<int64_t>(params.groups, 1);
    return std::clamp<int64_t>(RoundUp(2 * mean, kCoarseWidthStep), kCoarseWidthStep, kMaxWidth);
  }

  // The other methods need this to have passed.
  Status Check() const {
    if (std::min({params.groups, params.rows, params.n, params.k}) == 0) {
      return Decline("it needs sizes of 1 or more");
    }
    if (std::max({params.rows, params.n, params.k}) > kMaxExtent) {
      return Decline("it needs T, N and K of at most ", kMaxExtent);
    }
    if (paired && sms < 2) return Decline("a pair of blocks needs num_sms of 2 or more");
    if (max_items() > kMaxExtent) return Decline("it needs at most ", kMaxExtent, " tiles");
    return {};
  }

  int cluster_size() const { return paired ? 2 : 1; }
  int64_t grid_rows() const { return CeilDiv(params.n, kTileRows * cluster_size()); }
  int64_t clusters() const { return std::min<int64_t>(max_items(), sms / cluster_size()); }
  int64_t max_items() const {
    return grouped::GroupTable::MaxTiles(params.groups, params.rows, width) * grid_rows();
  }

  // Whether most experts fit one tile's width, so that L2 need not keep their weights.
  bool ReadsWeightsOnce() const { return 2 * params.rows <= params.groups * width; }

  // As if every tile were of the greatest width.
  double EstimatedSeconds() const {
    constexpr double kStepSeconds = 1e-6;  // For 64 values of k, or 64 columns of the output.
    const double steps = CeilDiv(params.k, kBlockK) + CeilDiv(width, kConsumerRows);
    return CeilDiv(max_items(), clusters()) * steps * kStepSeconds;
  }

  // In GroupTable::Bytes of workspace.
  grouped::GroupTable TableAt(void* memory) const {
    return {static_cast<grouped::GroupStart*>(memory), params.groups, width};
  }

  GroupedScheduler Scheduler(const grouped::GroupTable& table, int panels = 1) const {
    constexpr uint32_t kBand = 8;  // Tiles of an expert's rows.
    return {table,
            static_cast<int>(params.n),
            static_cast<uint32_t>(grid_rows()),
            kBand,
            static_cast<int>(CeilDiv(params.k, panels * kBlockK)),
            static_cast<int>(clusters()),
            paired};
  }
};

}  // namespace kernelserve::sm90::gemm
