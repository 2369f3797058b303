#include "kernels/lib/grouped/cpu_gemm.h"

#include <algorithm>
#include <cmath>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernelserve/convert.h"

namespace kernelserve::grouped {
namespace {

constexpr int64_t kTile = TiledGemm::kTile;

void Run(const Params& params, const CpuOperands& operands, const TiledGemm& gemm,
         const LaunchArgs& args) {
  const GroupTable table = {args.workspace_at<GroupStart>(gemm.workspace_bytes()), params.groups,
                            kTile};
  if (!FillTable(params, args.inputs[operands.split_sizes], table, args.error)) return;
  const int64_t row_bytes = params.n * SizeOf(params.out_dtype);
  std::fill_n(static_cast<std::byte*>(args.outputs[0]) + table.rows() * row_bytes,
              (params.rows - table.rows()) * row_bytes, std::byte{0});
  const GemmOperand x = operands.x(args);
  const int64_t across = CeilDiv(params.n, kTile);
  gemm.ForEachTile(table.tiles() * across, args.workspace, [&](int64_t index, float* scratch) {
    const RowTile tile = table.Find(index / across);
    const IndexRange columns = TiledGemm::TileRange(index % across, params.n);
    float* accum = gemm.Accumulate(x, {tile.first_row, tile.rows}, operands.w(args, tile.group),
                                   columns, scratch);
    for (int64_t i = 0; operands.redo && i < tile.rows * columns.count; ++i) {
      if (std::isfinite(accum[i])) continue;
      accum[i] = operands.redo(args, tile.first_row + i / columns.count, tile.group,
                               columns.first + i % columns.count);
    }
    for (int64_t i = 0; i < tile.rows; ++i) {
      for (int64_t j = 0; operands.addend && j < columns.count; ++j) {
        accum[i * columns.count + j] +=
            operands.addend(args, tile.first_row + i, columns.first + j);
      }
      FromFloats(accum + i * columns.count, columns.count, args.outputs[0], params.out_dtype,
                 (tile.first_row + i) * params.n + columns.first);
    }
  });
}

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

Plan PlanOnCpu(const Params& params, const CpuOperands& operands, const Cost& cost,
               const DeviceInfo& device, const PlanOptions& options) {
  const int64_t table_bytes = GroupTable::Bytes(params.groups);
  const int64_t max_tiles =
      GroupTable::MaxTiles(params.groups, params.rows, kTile) * CeilDiv(params.n, kTile);
  const TiledGemm gemm(params.rows, params.n, params.k, max_tiles,
                       options.workspace_limit - table_bytes);
  return {
      .workspace_bytes = gemm.workspace_bytes() + table_bytes,
      .estimated_seconds = gemm.EstimateSeconds(cost, device),
      .launch = OnCpuStream([=](const LaunchArgs& args) { Run(params, operands, gemm, args); }),
  };
}

}  // namespace kernelserve::grouped
