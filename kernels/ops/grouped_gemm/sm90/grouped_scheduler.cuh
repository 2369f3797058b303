// Hands out the tiles of a grouped product, whose left operand is w and whose right is x.
//
// An expert's rows are cut into tiles of equal width. Tiles of different experts differ in cost, so
// each cluster claims its next from a counter. No result depends on who computes it.
#pragma once

#include <cstdint>

#include "kernels/lib/grouped/padding.cuh"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/ops/gemm/sm90/work.h"
#include "kernels/ops/grouped_gemm/group_table.h"

namespace kernelserve::sm90::matmul {

// Passes one number at a time from the first block of a cluster to the second.
class Mailbox {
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
  using Shared = Mailbox;

  grouped_gemm::GroupTable table;  // Its tile_rows is the greatest width.
  int n;
  uint32_t cell_rows;
  uint32_t band;
  int k_blocks;
  int clusters;
  bool paired;  // The two blocks share x.

  __device__ int Next(int /*index*/, Mailbox& mailbox) const {
    if (paired && ClusterRank() == 1) return mailbox.Receive();
    const int next = clusters + atomicAdd(table.counter(), 1);
    if (paired) mailbox.Send(next);
    return next;
  }

  __device__ __forceinline__ Tile At(int index) const {
    const uint32_t row_tile = index / cell_rows;
    if (row_tile >= table.tiles()) return {};
    const int group = table.Find(row_tile).group;
    const grouped_gemm::GroupStart start = table.starts[group];
    const uint32_t tiles = table.starts[group + 1].tile - start.tile;
    const uint32_t size = table.starts[group + 1].row - start.row;
    const Cell cell = BandedCell(index - start.tile * cell_rows, cell_rows, tiles, band);
    // The first `wider` tiles take one more step than the others.
    const uint32_t steps = CeilDiv(size, kWidthStep);
    const int each = steps / tiles;
    const int wider = steps - each * tiles;
    const int offset = (cell.column * each + min(cell.column, wider)) * kWidthStep;
    const int row = (paired ? 2 * cell.row + ClusterRank() : cell.row) * kTileRows;
    return {.row = row,
            .column = static_cast<int>(start.row) + offset,
            .rows = max(min(n - row, kTileRows), 0),
            .columns =
                min((each + (cell.column < wider)) * kWidthStep, static_cast<int>(size) - offset),
            .left_matrix = group,
            .k_blocks = k_blocks};
  }
};

// For an output whose rows after the last expert's must be zeros.
struct PaddedScheduler : GroupedScheduler {
  grouped_gemm::Padding padding;

  // Called by the spare warp of each block, beside the GEMM.
  __device__ void ZeroPadding() const {
    padding.Zero(table, blockIdx.x * kWarpSize + LaneIndex(), gridDim.x * kWarpSize);
  }
};

}  // namespace kernelserve::sm90::matmul
