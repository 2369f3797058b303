// grouped_gemm.sm80_split: f32 on the tensor cores. The weights are the GEMM's operand a, so an
// expert's rows are padded to as few as 64.
#ifndef __HIP__

#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/padding.cuh"
#include "kernels/lib/mma/split_gemm.cuh"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::grouped_gemm {
namespace {

template <typename Gemm>
struct SplitShared {
  typename Gemm::Storage gemm;
  // The accumulators leave no registers for these.
  grouped::RowTile tile;
  int64_t first_column;
  int next_index;

  // Moves to this block's next tile, or to one without rows.
  __device__ void Advance(const Params& params, const grouped::GroupTable& table) {
    const auto down = static_cast<int>(table.tiles());
    const auto across = static_cast<int>(CeilDiv(params.n, Gemm::kRows));
    tile.rows = 0;
    if (next_index >= down * across) return;
    const mma::TilePlace place = mma::PlaceInBands(next_index, down, across);
    tile = table.Find(place.down);
    first_column = int64_t{place.across} * Gemm::kRows;
    next_index += gridDim.x;
  }
};

template <typename Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, Gemm::kBlocksPerProcessor)
    SplitKernel(const Params params, const float* x, const float* w,
                const grouped::GroupTable table, void* out, const grouped::Padding padding) {
  auto& shared = *gpu::DynamicShared<SplitShared<Gemm>>();
  padding.Zero(table, gpu::GlobalThread(), gpu::GridThreads());
  const auto k = static_cast<int>(params.k);
  if (threadIdx.x == 0) shared.next_index = blockIdx.x;
  while (true) {
    if (threadIdx.x == 0) shared.Advance(params, table);
    __syncthreads();
    if (shared.tile.rows == 0) return;
    const grouped::RowTile& tile = shared.tile;
    const float* weights = w + (tile.group * params.n + shared.first_column) * k;
    Gemm::Multiply(shared.gemm, mma::Lines{weights, params.n - shared.first_column, k},
                   mma::Lines{x + tile.first_row * k, tile.rows, k}, k);
    const int64_t column = shared.first_column + threadIdx.x;
    const int64_t first = tile.first_row * params.n + column;
    Gemm::ForEachSum(shared.gemm, column < params.n ? tile.rows : 0, [&](int row, float sum) {
      gpu::StoreFloat(out, params.out_dtype, first + row * params.n, sum);
    });
    __syncthreads();
  }
}

template <typename Gemm>
int64_t MaxSplitTiles(const Params& params) {
  return grouped::GroupTable::MaxTiles(params.groups, params.rows, Gemm::kColumns) *
         CeilDiv(params.n, Gemm::kRows);
}

template <typename Gemm>
Plan PlanSplitWith(const Problem& problem, const Params& params, int sms,
                   const DeviceInfo& device) {
  const int64_t max_tiles = MaxSplitTiles<Gemm>(params);
  // Nothing binds a block to a multiprocessor, so a share of them means that many blocks.
  const gpu::Grid grid = {sms < device.processors ? sms : gpu::BlocksFor(max_tiles), Gemm::kThreads,
                          sizeof(SplitShared<Gemm>)};
  return {
      .workspace_bytes = grouped::GroupTable::Bytes(params.groups),
      .estimated_seconds = EstimateSeconds({.bytes = problem.cost.bytes}, device, 1) +
                           Gemm::Seconds(max_tiles, params.k, sms, device),
      .launch = [=](const LaunchArgs& args) -> Status {
        const grouped::GroupTable table = {args.workspace_at<grouped::GroupStart>(0), params.groups,
                                           Gemm::kColumns};
        KS_RETURN_IF_ERROR(grouped::LaunchFillTable(params, args.inputs[kSplitSizes], table, args));
        return gpu::Launch(SplitKernel<Gemm>, grid, args.stream, params,
                           static_cast<const float*>(args.inputs[kX]),
                           static_cast<const float*>(args.inputs[kW]), table, args.outputs[0],
                           grouped::Padding::Of(params, args.outputs[0]));
      },
  };
}

Result<Plan> PlanSplit(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  KS_RETURN_IF_ERROR(quantized::DeclineIfGiven(problem, kWScale));
  const Params params = ParamsOf(problem);
  if (params.dtype != DType::kF32) return Decline("it needs f32 input");
  if (params.k < mma::kBlock || params.k > mma::kMaxDepth) {
    return Decline("it needs a K from 16 to 2^30");
  }
  if (MaxSplitTiles<mma::NarrowSplitGemm>(params) > mma::kMaxTiles) {
    return Decline("it takes at most 2^22 tiles");
  }
  KS_ASSIGN_OR_RETURN(const int sms, grouped::UsableSms(params, device));
  return gpu::ChooseTile<mma::WideSplitGemm, mma::NarrowSplitGemm>(
      options, [&]<typename Gemm>() { return PlanSplitWith<Gemm>(problem, params, sms, device); });
}

// The narrowest tile here is then mostly empty, and the portable kernel has a narrower one.
bool HasFewRows(const Problem& problem) {
  constexpr int64_t kFewRows = 24;
  const Params params = ParamsOf(problem);
  return params.rows <= kFewRows * params.groups;
}

const bool kSplitRegistered = mma::RegisterSplit(
    {.op = "grouped_gemm", .doc = "f32 as three bf16 terms.", .configs = mma::SplitGemmNames()},
    PlanSplit, HasFewRows);

}  // namespace
}  // namespace kernelserve::grouped_gemm

#endif
