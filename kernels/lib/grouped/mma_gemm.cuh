// The grouped GEMM on the matrix units, for any operator that can give its operands.
//
// `Operands` is plain data with X<Gemm>(params, first_row, rows) and
// W<Gemm>(params, group, first_column), which give loaders for an mma::BlockGemm.
#pragma once

#include <functional>

#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/padding.cuh"
#include "kernels/lib/mma/planning.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"

namespace kernelserve::grouped {

template <typename Gemm>
struct MmaShared {
  typename Gemm::Storage gemm;
  // The accumulators leave no registers for these.
  RowTile tile;
  int64_t first_column;
};

template <typename Gemm, typename Operands>
__global__ void __launch_bounds__(Gemm::kThreads)
    GroupedMmaKernel(const Params params, const Operands operands, const GroupTable table,
                     void* out, const Padding padding) {
  auto& shared = *gpu::DynamicShared<MmaShared<Gemm>>();
  padding.Zero(table, gpu::GlobalThread(), gpu::GridThreads());
  const auto down = static_cast<int>(table.tiles());
  const auto across = static_cast<int>(CeilDiv(params.n, Gemm::Shape::kColumns));
  for (int index = blockIdx.x; index < down * across; index += gridDim.x) {
    if (threadIdx.x == 0) {
      const mma::TilePlace place = mma::PlaceInBands(index, down, across);
      shared.tile = table.Find(place.down);
      shared.first_column = int64_t{place.across} * Gemm::Shape::kColumns;
    }
    __syncthreads();
    Gemm gemm(shared.gemm);
    gemm.Multiply(operands.template X<Gemm>(params, shared.tile.first_row, shared.tile.rows),
                  operands.template W<Gemm>(params, shared.tile.group, shared.first_column),
                  params.k);
    const RowTile tile = shared.tile;
    const int64_t column = shared.first_column + Gemm::EpilogueColumn();
    gemm.RunEpilogue([&](int i, const gpu::Quad& quad) {
      if (i >= tile.rows) return;
      gpu::StoreQuad(out, params.out_dtype, (tile.first_row + i) * params.n + column,
                     params.n - column, quad);
    });
  }
}

template <typename Shape>
int64_t MaxTilesOf(const Params& params) {
  return GroupTable::MaxTiles(params.groups, params.rows, Shape::kRows) *
         CeilDiv(params.n, Shape::kColumns);
}

inline Status CheckMmaSizes(const Params& params) {
  if (params.k == 0 || params.k % mma::kChunk != 0 || params.k > mma::kMaxDepth) {
    return Decline("it needs a K that is a multiple of 8, from 8 to 2^30");
  }
  if (MaxTilesOf<mma::SmallShape>(params) > mma::kMaxTiles) {
    return Decline("it takes at most 2^22 tiles");
  }
  return {};
}

// `split_sizes` is the input that holds them. The table lies at the start of the workspace.
template <typename Gemm, typename Operands>
Plan PlanOnMatrixUnits(const Problem& problem, const Params& params, int split_sizes, int sms,
                       const std::function<Operands(const LaunchArgs&)>& operands_of,
                       const DeviceInfo& device) {
  using Shape = typename Gemm::Shape;
  const int64_t max_tiles = MaxTilesOf<Shape>(params);
  // Nothing binds a block to a multiprocessor, so a share of them means that many blocks.
  const gpu::Grid grid = {sms < device.processors ? sms : gpu::BlocksFor(max_tiles), Gemm::kThreads,
                          sizeof(MmaShared<Gemm>)};
  return Plan{
      .workspace_bytes = GroupTable::Bytes(params.groups),
      .estimated_seconds = EstimateSeconds({.bytes = problem.cost.bytes}, device, 1) +
                           mma::ShapeSeconds<Shape>(max_tiles, params.k, sms, device),
      .launch = [=](const LaunchArgs& args) -> Status {
        const GroupTable table = {args.workspace_at<GroupStart>(0), params.groups, Shape::kRows};
        KS_RETURN_IF_ERROR(LaunchFillTable(params, args.inputs[split_sizes], table, args));
        return gpu::Launch(GroupedMmaKernel<Gemm, Operands>, grid, args.stream, params,
                           operands_of(args), table, args.outputs[0],
                           Padding::Of(params, args.outputs[0]));
      },
  };
}

}  // namespace kernelserve::grouped
