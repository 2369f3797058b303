#include "kernels/ops/grouped_gemm/cpu.h"

#include <algorithm>
#include <cmath>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/core/registry.h"
#include "kernels/ops/grouped_gemm/group_table.h"
#include "kernelserve/convert.h"

namespace kernelserve::grouped_gemm {
namespace {

constexpr int64_t kTile = TiledGemm::kTile;

void Run(const Params& params, const CpuFactors& factors, const TiledGemm& product,
         const LaunchArgs& args) {
  const GroupTable table = {args.workspace_at<GroupStart>(product.workspace_bytes()), params.groups,
                            kTile};
  if (!FillTable(params, args.inputs[factors.split_sizes], table, args.error)) return;
  const int64_t row_bytes = params.n * SizeOf(params.out_dtype);
  std::fill_n(static_cast<std::byte*>(args.outputs[0]) + table.rows() * row_bytes,
              (params.rows - table.rows()) * row_bytes, std::byte{0});
  const GemmOperand x = factors.x(args);
  const int64_t across = CeilDiv(params.n, kTile);
  product.ForEachTile(table.tiles() * across, args.workspace, [&](int64_t index, float* scratch) {
    const RowTile tile = table.Find(index / across);
    const IndexRange columns = TiledGemm::TileRange(index % across, params.n);
    float* sums = product.Accumulate(x, {tile.first_row, tile.rows}, factors.w(args, tile.group),
                                     columns, scratch);
    for (int64_t i = 0; factors.redo && i < tile.rows * columns.count; ++i) {
      if (std::isfinite(sums[i])) continue;
      sums[i] = factors.redo(args, tile.first_row + i / columns.count, tile.group,
                             columns.first + i % columns.count);
    }
    for (int64_t i = 0; i < tile.rows; ++i) {
      FromFloats(sums + i * columns.count, columns.count, args.outputs[0], params.out_dtype,
                 (tile.first_row + i) * params.n + columns.first);
    }
  });
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  const Params params = ParamsOf(problem);
  const CpuFactors factors = {
      .x =
          [=](const LaunchArgs& args) {
            return DenseOperand(args.inputs[kX], params.dtype, 0, params.k, 1);
          },
      .w =
          [=](const LaunchArgs& args, int64_t group) {
            return DenseOperand(args.inputs[kW], params.dtype, group * params.n * params.k,
                                params.k, 1);
          },
  };
  return PlanOnCpu(params, factors, problem.cost, device, options);
}

const bool kRegistered = RegisterKernel({
    .op = "grouped_gemm",
    .name = "grouped_gemm.cpu",
    .doc = "OpenBLAS on f32 tiles, one per thread. It ignores num_sms.",
    .plan = PlanCpu,
});

}  // namespace

bool FillTable(const Params& params, const void* sizes, const GroupTable& table, ErrorWord* error) {
  GroupStart next = {};
  for (int64_t group = 0; group < params.groups; ++group) {
    table.starts[group] = next;
    const int64_t size = params.SizeOfGroup(sizes, group);
    if (size < 0 || size > params.rows) {
      ReportError(error, kBadSize, group, size);
      return false;
    }
    next = {next.row + size, next.tile + CeilDiv(size, table.tile_rows)};
  }
  table.starts[params.groups] = next;
  if (next.row > params.rows) ReportError(error, kBadSum, 0, next.row);
  return next.row <= params.rows;
}

Plan PlanOnCpu(const Params& params, const CpuFactors& factors, const Cost& cost,
               const DeviceInfo& device, const PlanOptions& options) {
  const int64_t table_bytes = GroupTable::Bytes(params.groups);
  const int64_t max_tiles =
      GroupTable::MaxTiles(params.groups, params.rows, kTile) * CeilDiv(params.n, kTile);
  const TiledGemm product(params.rows, params.n, params.k, max_tiles,
                          options.workspace_limit - table_bytes);
  return {
      .workspace_bytes = product.workspace_bytes() + table_bytes,
      .estimated_seconds = product.EstimateSeconds(cost, device),
      .launch = OnCpuStream([=](const LaunchArgs& args) { Run(params, factors, product, args); }),
  };
}

}  // namespace kernelserve::grouped_gemm
