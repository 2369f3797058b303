// The portable grouped GEMM, for any operator that can give its operands.
//
// `Operands` is plain data with
//   X(params, first_row, rows), W(params, group, first_column)   loaders, for MultiplyTile
//   Finish(value, row, group, column)                            the result for an accumulator
//   Needed()                                                     false to leave the output alone
#pragma once

#include <functional>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/padding.cuh"
#include "kernels/lib/grouped/params.h"
#include "kernels/lib/simt/tile_choice.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"

namespace kernelserve::grouped {

template <typename Tile, typename Operands>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerProcessor)
    GroupedKernel(const Params params, const Operands operands, const GroupTable table, void* out,
                  const Padding padding) {
  __shared__ gpu::TileStorage<Tile> storage;
  // The accumulators leave no registers for these.
  __shared__ RowTile tile;
  __shared__ int64_t first_column;
  if (!operands.Needed()) return;
  padding.Zero(table, gpu::GlobalThread(), gpu::GridThreads());
  const int64_t across = CeilDiv(params.n, Tile::kColumns);
  for (int64_t index = blockIdx.x; index < table.tiles() * across; index += gridDim.x) {
    if (threadIdx.x == 0) {
      tile = table.Find(index / across);
      first_column = index % across * Tile::kColumns;
    }
    __syncthreads();
    const auto store = [&](int i, int j, gpu::Quad quad) {
      if (i >= tile.rows) return;
      const int64_t column = first_column + j;
#pragma unroll
      for (int v = 0; v < 4; ++v) {
        if (column + v >= params.n) break;
        quad.values[v] =
            operands.Finish(quad.values[v], tile.first_row + i, tile.group, column + v);
      }
      gpu::StoreQuad(out, params.out_dtype, (tile.first_row + i) * params.n + column,
                     params.n - column, quad);
    };
    gpu::MultiplyTile(storage, operands.X(params, tile.first_row, tile.rows),
                      operands.W(params, tile.group, first_column), params.k, store);
  }
}

// `split_sizes` is the input that holds them.
template <typename Operands>
Result<Plan> PlanOnGpu(const Params& params, int split_sizes,
                       const std::function<Operands(const LaunchArgs&)>& operands_of,
                       const DeviceInfo& device, const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(const int sms, UsableSms(params, device));
  return gpu::ChooseTile(options, [&]<typename Tile>() {
    const int64_t max_tiles = GroupTable::MaxTiles(params.groups, params.rows, Tile::kRows) *
                              CeilDiv(params.n, Tile::kColumns);
    // Nothing binds a block to a multiprocessor, so a share of them means that many blocks.
    const int64_t blocks = sms < device.processors ? sms : gpu::BlocksFor(max_tiles);
    return Plan{
        .workspace_bytes = GroupTable::Bytes(params.groups),
        .estimated_seconds = gpu::TileSeconds<Tile>(max_tiles, params.k, sms, device),
        .launch = [=](const LaunchArgs& args) -> Status {
          const GroupTable table = {args.workspace_at<GroupStart>(0), params.groups, Tile::kRows};
          KS_RETURN_IF_ERROR(LaunchFillTable(params, args.inputs[split_sizes], table, args));
          return gpu::Launch(GroupedKernel<Tile, Operands>, {blocks, Tile::kThreads}, args.stream,
                             params, operands_of(args), table, args.outputs[0],
                             Padding::Of(params, args.outputs[0]));
        },
    };
  });
}

}  // namespace kernelserve::grouped
