#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/simt/tile_choice.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"
#include "kernels/ops/grouped_gemm_wgrad/op.h"

namespace kernelserve::wgrad {
namespace {

using grouped::GroupTable;
using grouped::Params;
using Tile = gpu::LargeTile;

__host__ __device__ int64_t TilesPerExpert(const Params& p) {
  return CeilDiv(p.n, Tile::kRows) * CeilDiv(p.k, Tile::kColumns);
}

// A block accumulates one tile over all its expert's rows, in order.
__global__ void __launch_bounds__(Tile::kThreads)
    WeightGradientKernel(const Params p, const void* x, const void* d_out, const GroupTable table,
                         void* out) {
  __shared__ gpu::TileStorage<Tile> storage;
  // Bad sizes leave the table with no rows, and its other entries unfit to read.
  const bool has_rows = table.rows() > 0;
  const int64_t across = CeilDiv(p.k, Tile::kColumns);
  for (int64_t tile = blockIdx.x; tile < p.groups * TilesPerExpert(p); tile += gridDim.x) {
    const int64_t group = tile / TilesPerExpert(p);
    const int64_t row = tile % TilesPerExpert(p) / across * Tile::kRows;
    const int64_t column = tile % across * Tile::kColumns;
    const int64_t first = has_rows ? table.starts[group].row : 0;
    const int64_t depth = has_rows ? table.starts[group + 1].row - first : 0;
    const gpu::DenseLoader left(d_out, p.dtype, first * p.n + row, 1, p.n, p.n - row, depth);
    const gpu::DenseLoader right(x, p.dtype, first * p.k + column, 1, p.k, p.k - column, depth);
    gpu::MultiplyTile(storage, left, right, depth, [&](int i, int j, const gpu::Quad& quad) {
      if (row + i >= p.n) return;
      gpu::StoreQuad(out, p.out_dtype, (group * p.n + row + i) * p.k + column + j, p.k - column - j,
                     quad);
    });
  }
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  const int64_t each = p.groups == 0 ? 0 : TilesPerExpert(p);
  return Plan{
      .workspace_bytes = GroupTable::Bytes(p.groups),
      // At worst one expert has every row, and the others only write zeros.
      .estimated_seconds = gpu::TileSeconds<Tile>(each, p.rows, device.processors, device) +
                           gpu::TileSeconds<Tile>(p.groups * each, 0, device.processors, device),
      .launch = [=](const LaunchArgs& args) -> Status {
        const GroupTable table = {args.workspace_at<grouped::GroupStart>(0), p.groups, Tile::kRows};
        KS_RETURN_IF_ERROR(LaunchFillTable(p, args.inputs[kSplitSizes], table, args));
        return gpu::Launch(WeightGradientKernel, {gpu::BlocksFor(p.groups * each), Tile::kThreads},
                           args.stream, p, args.inputs[kX], args.inputs[kDOut], table,
                           args.outputs[0]);
      },
  };
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "grouped_gemm_wgrad", "Register-tiled f32 arithmetic, for any GPU and any problem.",
    PlanPortable);

}  // namespace
}  // namespace kernelserve::wgrad
