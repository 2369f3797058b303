#include <algorithm>
#include <array>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/tiled_product.h"
#include "kernels/core/index.h"
#include "kernels/core/registry.h"
#include "kernels/ops/gemm/activation.h"
#include "kernels/ops/gemm/op.h"
#include "kernelserve/convert.h"

namespace kernelserve::gemm {
namespace {

constexpr int64_t kTile = TiledProduct::kTile;

// The entry of c that a batch adds, or -1 after reporting a bad one.
int64_t EntryOf(const Params& params, const LaunchArgs& args, int64_t batch) {
  const int64_t entry = LoadIndex(args.inputs[kCIndex], params.index_dtype, batch);
  if (entry >= 0 && entry < params.c_entries) return entry;
  ReportError(args.error, kBadCIndex, batch, entry);
  return -1;
}

bool IndexIsValid(const Params& params, const LaunchArgs& args) {
  for (int64_t batch = 0; params.has_c_index && batch < params.batch; ++batch) {
    if (EntryOf(params, args, batch) < 0) return false;
  }
  return true;
}

// Part of one row of c or y, whose matrix starts at `offset`.
void LoadRow(const void* data, DType dtype, int64_t offset, const Strides& strides, int64_t row,
             IndexRange columns, float* out) {
  const int64_t first = offset + row * strides.row + columns.first * strides.column;
  const bool broadcast = strides.column == 0;
  ToFloats(data, dtype, first, broadcast ? 1 : columns.count, out);
  if (broadcast) std::fill_n(out + 1, columns.count - 1, out[0]);
}

void FinishTile(const Params& params, const LaunchArgs& args, int64_t batch, IndexRange rows,
                IndexRange columns, float* sums) {
  // Checked again, since shared memory can change under a running kernel.
  const int64_t entry = params.has_c_index ? EntryOf(params, args, batch) : 0;
  if (entry < 0) return;
  const int64_t c_offset = params.BatchOffset(params.c, batch) + entry * params.c_entry_stride;
  const int64_t y_offset = params.BatchOffset(params.y, batch);
  std::array<float, kTile> operand;  // NOLINT(*-member-init): filled before each use.
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row, sums += columns.count) {
    for (int64_t j = 0; j < columns.count; ++j) sums[j] *= params.alpha;
    if (params.has_c) {
      LoadRow(args.inputs[kC], params.c_dtype, c_offset, params.c, row, columns, operand.data());
      for (int64_t j = 0; j < columns.count; ++j) sums[j] += params.beta * operand[j];
    }
    if (params.activation != Activation::kNone) {
      for (int64_t j = 0; j < columns.count; ++j) sums[j] = Activate(params.activation, sums[j]);
    }
    if (params.has_y) {
      LoadRow(args.inputs[kY], params.y_dtype, y_offset, params.y, row, columns, operand.data());
      for (int64_t j = 0; j < columns.count; ++j) sums[j] *= 1 + operand[j];
    }
    FromFloats(sums, columns.count, args.outputs[0], params.out_dtype,
               (batch * params.m + row) * params.n + columns.first);
  }
}

void RunTile(const Params& params, const LaunchArgs& args, const TiledProduct& product,
             int64_t tile, float* scratch) {
  const int64_t across = CeilDiv(params.n, kTile);
  const int64_t down = CeilDiv(params.m, kTile);
  const int64_t batch = tile / (across * down);
  const IndexRange rows = TiledProduct::TileRange(tile / across % down, params.m);
  const IndexRange columns = TiledProduct::TileRange(tile % across, params.n);
  const Factor a = DenseFactor(args.inputs[kA], params.dtype, params.BatchOffset(params.a, batch),
                               params.a.row, params.a.column);
  const Factor b = DenseFactor(args.inputs[kB], params.dtype, params.BatchOffset(params.b, batch),
                               params.b.column, params.b.row);
  FinishTile(params, args, batch, rows, columns, product.Sum(a, rows, b, columns, scratch));
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  constexpr double kSecondsPerTile = 1e-6;  // What a batch of tiny products costs.
  const Params params = FoldBatchIntoRows(ParamsOf(problem));
  const int64_t tiles = params.batch * CeilDiv(params.m, kTile) * CeilDiv(params.n, kTile);
  const TiledProduct product(params.m, params.n, params.k, tiles, options.workspace_limit);
  return Plan{
      .workspace_bytes = product.workspace_bytes(),
      .estimated_seconds = product.EstimateSeconds(problem.cost, device) +
                           static_cast<double>(tiles) * kSecondsPerTile,
      .launch = OnCpuStream([=](const LaunchArgs& args) {
        if (!IndexIsValid(params, args)) return;
        product.ForEachTile(tiles, args.workspace, [&](int64_t tile, float* scratch) {
          RunTile(params, args, product, tile, scratch);
        });
      }),
  };
}

const bool kRegistered = RegisterKernel({
    .op = "gemm",
    .name = "gemm.cpu",
    .doc = "OpenBLAS on f32 tiles, one per thread.",
    .plan = PlanCpu,
});

}  // namespace
}  // namespace kernelserve::gemm
