#include <algorithm>
#include <array>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/core/index.h"
#include "kernels/lib/cpu/bf16_product.h"
#include "kernels/lib/cpu/row_math.h"
#include "kernels/lib/cpu/tiled_gemm.h"
#include "kernels/lib/cpu/vector_math.h"
#include "kernels/ops/gemm/activation.h"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {
namespace {

constexpr int64_t kMaxTileSide = 1024;

struct OutputTile {
  int64_t batch;
  IndexRange rows;
  IndexRange columns;
};

struct Tiling {
  int64_t rows = TiledGemm::kTile;
  int64_t columns = TiledGemm::kTile;

  int64_t Count(const Params& p) const {
    return p.batch * CeilDiv(p.m, rows) * CeilDiv(p.n, columns);
  }

  OutputTile At(const Params& p, int64_t tile) const {
    const int64_t across = CeilDiv(p.n, columns);
    const int64_t down = CeilDiv(p.m, rows);
    const int64_t top = tile / across % down * rows;
    const int64_t left = tile % across * columns;
    return {tile / (across * down),
            {top, std::min(rows, p.m - top)},
            {left, std::min(columns, p.n - left)}};
  }
};

// The libraries copy both operands for every tile, which favours large tiles, while the threads
// need equal shares. This weighs the two, among tiles of at most `most_sums`.
Tiling FastestTiling(const Params& p, int64_t threads, int64_t most_sums) {
  constexpr int64_t kCopyCost = 32;  // Of one value, in multiply-adds.
  constexpr int64_t kGrain = 16;
  const auto even = [](int64_t size, int64_t most) {
    return size <= most ? most : RoundUp(CeilDiv(size, CeilDiv(size, most)), kGrain);
  };
  const auto cost = [&](const Tiling& tiling) {
    const int64_t rows = std::min(tiling.rows, p.m);
    const int64_t columns = std::min(tiling.columns, p.n);
    return static_cast<double>(CeilDiv(tiling.Count(p), threads)) *
           static_cast<double>(rows * columns + kCopyCost * (rows + columns));
  };
  Tiling best;
  for (int64_t rows = TiledGemm::kTile; rows <= kMaxTileSide; rows += TiledGemm::kTile) {
    for (int64_t columns = TiledGemm::kTile; columns <= kMaxTileSide; columns += TiledGemm::kTile) {
      const Tiling tiling = {even(p.m, rows), even(p.n, columns)};
      if (tiling.rows * tiling.columns <= most_sums && cost(tiling) < cost(best)) best = tiling;
    }
  }
  return best;
}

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
  row_math::Load(data, dtype, first, row_math::Row(out, broadcast ? 1 : columns.count));
  if (broadcast) std::fill_n(out + 1, columns.count - 1, out[0]);
}

KS_WIDE void ActivateRow(Activation activation, row_math::Row row) {
  // A constant activation leaves no branch in the loop.
  const auto apply_if = [&](Activation constant) {
    if (activation != constant) return;
    for (float& value : row) value = Activate(constant, value);
  };
  apply_if(Activation::kRelu);
  apply_if(Activation::kGelu);
  apply_if(Activation::kGeluTanh);
  apply_if(Activation::kSilu);
}

// Applies the epilogue to the sums, whose rows are `stride` apart. False after a bad index.
bool FinishTile(const Params& params, const LaunchArgs& args, const OutputTile& tile, float* accum,
                int64_t stride) {
  const auto [batch, rows, columns] = tile;
  // Checked again, since shared memory can change under a running kernel.
  const int64_t entry = params.has_c_index ? EntryOf(params, args, batch) : 0;
  if (entry < 0) return false;
  const int64_t c_offset = params.BatchOffset(params.c, batch) + entry * params.c_entry_stride;
  const int64_t y_offset = params.BatchOffset(params.y, batch);
  std::array<float, kMaxTileSide> operand;  // NOLINT(*-member-init): filled before each use.
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row, accum += stride) {
    const row_math::Row values(accum, columns.count);
    if (params.alpha != 1) row_math::Affine(values, params.alpha);
    if (params.has_c) {
      LoadRow(args.inputs[kC], params.c_dtype, c_offset, params.c, row, columns, operand.data());
      row_math::Add(values, operand.data(), params.beta);
    }
    ActivateRow(params.activation, values);
    if (params.has_y) {
      LoadRow(args.inputs[kY], params.y_dtype, y_offset, params.y, row, columns, operand.data());
      row_math::Affine(row_math::Row(operand.data(), columns.count), 1, 1);
      row_math::MultiplyBy(values, operand.data());
    }
  }
  return true;
}

int64_t FirstOutput(const Params& params, const OutputTile& tile) {
  return (tile.batch * params.m + tile.rows.first) * params.n + tile.columns.first;
}

GemmOperand OperandA(const Params& params, const LaunchArgs& args, int64_t batch) {
  return DenseOperand(args.inputs[kA], params.dtype, params.BatchOffset(params.a, batch),
                      params.a.row, params.a.column);
}

GemmOperand OperandB(const Params& params, const LaunchArgs& args, int64_t batch) {
  return DenseOperand(args.inputs[kB], params.dtype, params.BatchOffset(params.b, batch),
                      params.b.column, params.b.row);
}

// With f32 throughout, nothing is converted, and the sums go straight to the output.
void RunInPlace(const Params& params, const LaunchArgs& args, const OutputTile& tile) {
  const IndexRange depth = {0, params.k};
  MatrixView right = OperandB(params, args, tile.batch)(tile.columns, depth, nullptr);
  right.transposed = !right.transposed;
  float* out = static_cast<float*>(args.outputs[0]) + FirstOutput(params, tile);
  Multiply({.m = tile.rows.count,
            .n = tile.columns.count,
            .k = params.k,
            .a = OperandA(params, args, tile.batch)(tile.rows, depth, nullptr),
            .b = right,
            .out = out,
            .out_stride = params.n});
  FinishTile(params, args, tile, out, params.n);
}

void RunInScratch(const Params& params, const LaunchArgs& args, const OutputTile& tile,
                  const TiledGemm& gemm, float* scratch) {
  const int64_t width = tile.columns.count;
  float* accum = gemm.Accumulate(OperandA(params, args, tile.batch), tile.rows,
                                 OperandB(params, args, tile.batch), tile.columns, scratch);
  if (!FinishTile(params, args, tile, accum, width)) return;
  for (int64_t i = 0; i < tile.rows.count; ++i) {
    row_math::Store(row_math::Row(accum + i * width, width), args.outputs[0], params.out_dtype,
                    FirstOutput(params, tile) + i * params.n);
  }
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  constexpr double kSecondsPerTile = 1e-6;  // What a batch of tiny GEMMs costs.
  if (problem.has_input(kBScale)) {
    return quantized::PlanOnCpu(QuantizedOf(problem), problem.cost, device, options);
  }
  const Params params = FoldBatchIntoRows(ParamsOf(problem));
  const bool in_place = params.dtype == DType::kF32 && params.out_dtype == DType::kF32;
  const bool bf16 =
      params.dtype == DType::kBF16 &&
      Bf16IsFaster(std::min(params.m, TiledGemm::kTile), std::min(params.n, TiledGemm::kTile),
                   std::min(params.k, TiledGemm::kTile));
  // In bf16, each thread's sums take workspace.
  const int64_t most_sums = in_place
                                ? kMaxTileSide * kMaxTileSide
                                : options.workspace_limit / device.processors / SizeOf(DType::kF32);
  const Tiling tiling =
      in_place || bf16 ? FastestTiling(params, device.processors, most_sums) : Tiling();
  const int64_t tiles = tiling.Count(params);
  const TiledGemm gemm = [&] {
    const int64_t limit = options.workspace_limit;
    if (in_place) return TiledGemm(0, 0, 0, tiles, limit);  // It only shares out the tiles.
    if (!bf16) return TiledGemm(params.m, params.n, params.k, tiles, limit);
    return TiledGemm::ForBf16(std::min(tiling.rows, params.m), std::min(tiling.columns, params.n),
                              params.k, tiles, limit);
  }();
  return Plan{
      .workspace_bytes = gemm.workspace_bytes(),
      .estimated_seconds =
          gemm.EstimateSeconds(problem.cost, device) + static_cast<double>(tiles) * kSecondsPerTile,
      .launch = OnCpuStream([=](const LaunchArgs& args) {
        if (!IndexIsValid(params, args)) return;
        gemm.ForEachTile(tiles, args.workspace, [&](int64_t tile, float* scratch) {
          if (in_place) {
            RunInPlace(params, args, tiling.At(params, tile));
          } else {
            RunInScratch(params, args, tiling.At(params, tile), gemm, scratch);
          }
        });
      }),
  };
}

const bool kRegistered =
    RegisterCpuKernel("gemm", "OpenBLAS or oneDNN on tiles, one per thread.", PlanCpu);

}  // namespace
}  // namespace kernelserve::gemm
