#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/lib/grouped/cpu_gemm.h"
#include "kernels/ops/grouped_gemm_wgrad/op.h"
#include "kernelserve/convert.h"

namespace kernelserve::wgrad {
namespace {

using grouped::GroupTable;
using grouped::Params;

int64_t TilesAlong(int64_t size) { return CeilDiv(size, TiledGemm::kTile); }
int64_t TilesOf(const Params& p) { return p.groups * TilesAlong(p.n) * TilesAlong(p.k); }

// `longest` is sized for an expert that has every row, so its scratch suits any expert.
void Run(const Params& p, const TiledGemm& longest, const LaunchArgs& args) {
  const GroupTable table = {args.workspace_at<grouped::GroupStart>(longest.workspace_bytes()),
                            p.groups, TiledGemm::kTile};
  if (!FillTable(p, args.inputs[kSplitSizes], table, args.error)) return;
  longest.ForEachTile(TilesOf(p), args.workspace, [&](int64_t tile, float* scratch) {
    const int64_t band = tile / TilesAlong(p.k);
    const int64_t group = band / TilesAlong(p.n);
    const IndexRange rows = TiledGemm::TileRange(band % TilesAlong(p.n), p.n);
    const IndexRange columns = TiledGemm::TileRange(tile % TilesAlong(p.k), p.k);
    const int64_t first = table.starts[group].row;
    const TiledGemm gemm(p.n, p.k, table.starts[group + 1].row - first, 1, 0);
    const float* accum = gemm.Accumulate(
        DenseOperand(args.inputs[kDOut], p.dtype, first * p.n, 1, p.n), rows,
        DenseOperand(args.inputs[kX], p.dtype, first * p.k, 1, p.k), columns, scratch);
    for (int64_t i = 0; i < rows.count; ++i) {
      FromFloats(accum + i * columns.count, columns.count, args.outputs[0], p.out_dtype,
                 (group * p.n + rows.first + i) * p.k + columns.first);
    }
  });
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  const int64_t table_bytes = GroupTable::Bytes(p.groups);
  const TiledGemm longest(p.n, p.k, p.rows, TilesOf(p), options.workspace_limit - table_bytes);
  return Plan{.workspace_bytes = longest.workspace_bytes() + table_bytes,
              .estimated_seconds = longest.EstimateSeconds(problem.cost, device),
              .launch = OnCpuStream([=](const LaunchArgs& args) { Run(p, longest, args); })};
}

const bool kRegistered = RegisterCpuKernel("grouped_gemm_wgrad",
                                           "OpenBLAS or oneDNN on tiles, one per thread.", PlanCpu);

}  // namespace
}  // namespace kernelserve::wgrad
