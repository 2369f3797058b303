// With few rows the weights' bytes are the whole cost, so they are read once, as they are stored.
// With many, they are dequantised into the workspace for a kernel on the matrix units.
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/grouped/padding.cuh"
#include "kernels/lib/inner_call.h"
#include "kernels/lib/quantized/encoder.cuh"
#include "kernels/lib/quantized/gemm.h"
#include "kernels/lib/quantized/lane_products.cuh"
#include "kernels/lib/quantized/schema.h"
#include "kernels/lib/reduce/warp.cuh"

namespace kernelserve::quantized {
namespace {

using gpu::kPack;
using gpu::Pack;

constexpr int kRows = 4;  // Of x, for which each weight is decoded once.
constexpr int kThreads = 128;
constexpr int kBlockColumns = kThreads / kLanes * kColumns;

// Each 16 lanes take 128 values through E4M3 and back.
__global__ void RoundToFp8Kernel(const void* x, DType dtype, int64_t packs, void* out,
                                 DType out_dtype) {
  for (int64_t first = int64_t{blockIdx.x} * blockDim.x; first < packs;
       first += gpu::GridThreads()) {
    // Lanes past the end repeat the last pack without storing, since a whole wave must shuffle.
    const int64_t index = first + threadIdx.x;
    Pack pack =
        gpu::DecodePack(gpu::FetchWholePack(x, dtype, min(index, packs - 1) * kPack), dtype);
    float largest = 0;
#pragma unroll
    for (const float value : pack.values) largest = fmaxf(largest, fabsf(value));
    const Encoder encode(gpu::LaneMax<kFp8Block / kPack>(largest));
#pragma unroll
    for (int i = 0; i < kPack; i += 2) {
      const float2 pair = gpu::UnpackE4M3(encode(pack.values[i], pack.values[i + 1]));
      pack.values[i] = pair.x * encode.scale();
      pack.values[i + 1] = pair.y * encode.scale();
    }
    if (index < packs) gpu::StoreWholePack(out, out_dtype, index * kPack, pack);
  }
}

Status LaunchRoundToFp8(const grouped::Params& shape, void* out, DType out_dtype,
                        int64_t most_blocks, const LaunchArgs& args) {
  const int64_t packs = shape.rows * shape.k / kPack;
  gpu::Grid grid = gpu::StridingGrid(packs);
  grid.blocks = std::min(grid.blocks, most_blocks);
  return gpu::Launch(RoundToFp8Kernel, grid, args.stream, args.inputs[Gemm::kX], shape.dtype, packs,
                     out, out_dtype);
}

template <Format kFormat>
__global__ void DequantizeKernel(const Weights w, int64_t runs, void* out, DType dtype) {
  using Run = StoredRun<kFormat>;
  const int64_t row_runs = w.k / kRunLength;
  for (int64_t i = gpu::GlobalThread(); i < runs; i += gpu::GridThreads()) {
    const int64_t matrix = i / row_runs / w.rows;
    const int64_t row = i / row_runs % w.rows;
    const Run run = StoredRow<kFormat>::Of(w, matrix, row).Fetch(i % row_runs);
#pragma unroll
    for (int part = 0; part < kRunPacks; ++part) {
      Pack pack = run.Decode(part);
#pragma unroll
      for (float& value : pack.values) value = value * Run::kGain * run.scale();
      gpu::StoreWholePack(out, dtype, i * kRunLength + part * kPack, pack);
    }
  }
}

struct Streamed {
  Gemm gemm;
  Weights w;
  const void* x;
  DType x_dtype;
  const void* addend;
  void* out;
  grouped::GroupTable table;  // A gemm has none.
  grouped::Padding padding;
};

// Every lane of the wave must call. Rows past the tile repeat its last, and so do columns past the
// weights' last. Neither are stored.
template <Format kFormat, int kTileRows>
__device__ __forceinline__ void MultiplyRows(const Streamed& s, const grouped::RowTile& tile,
                                             int64_t first_column) {
  const Weights& w = s.w;
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  StoredRow<kFormat> columns[kColumns];
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    columns[j] = StoredRow<kFormat>::Of(w, tile.group, min(first_column + j, w.rows - 1));
  }
  const auto load_x = [&](int i, int64_t first) {
    const int64_t row = tile.first_row + min(int64_t{i}, tile.rows - 1);
    return gpu::DecodePack(gpu::FetchWholePack(s.x, s.x_dtype, row * w.k + first), s.x_dtype);
  };
  float sums[kTileRows][kColumns] = {};
  AddLaneProducts(load_x, columns, w.k, sums);
  float own = 0;
#pragma unroll
  for (int i = 0; i < kTileRows * kColumns; ++i) {
    const float sum = gpu::LaneSum<kLanes>(sums[i / kColumns][i % kColumns]);
    if (i == lane) own = sum;
  }
  const int64_t row = tile.first_row + lane / kColumns;
  const int64_t column = first_column + lane % kColumns;
  if (lane / kColumns >= tile.rows || column >= w.rows) return;
  if (s.addend != nullptr) {
    own += gpu::LoadFloat(s.addend, s.gemm.addend_dtype, row * s.gemm.addend_pitch + column);
  }
  gpu::StoreFloat(s.out, s.gemm.shape.out_dtype, row * w.rows + column, own);
}

template <Format kFormat>
__global__ void __launch_bounds__(kThreads) StreamKernel(const Streamed s) {
  const grouped::Params& shape = s.gemm.shape;
  const bool has_groups = s.table.starts != nullptr;
  if (has_groups) s.padding.Zero(s.table, gpu::GlobalThread(), gpu::GridThreads());
  const int64_t across = CeilDiv(shape.n, kBlockColumns);
  const int64_t tiles = (has_groups ? s.table.tiles() : CeilDiv(shape.rows, kRows)) * across;
  for (int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const int64_t first = index / across * kRows;
    const grouped::RowTile tile =
        has_groups ? s.table.Find(index / across)
                   : grouped::RowTile{0, first, min(shape.rows - first, int64_t{kRows})};
    const int64_t column = index % across * kBlockColumns + threadIdx.x / kLanes * kColumns;
    // In a decoding step most experts have one row, which must not pay for four.
    if (tile.rows == 1) {
      MultiplyRows<kFormat, 1>(s, tile, column);
    } else {
      MultiplyRows<kFormat, kRows>(s, tile, column);
    }
  }
}

// Nothing binds a block to a multiprocessor, so a share of them means that many blocks.
Result<int64_t> MostBlocks(const grouped::Params& shape, const DeviceInfo& device) {
  KS_ASSIGN_OR_RETURN(const int sms, grouped::UsableSms(shape, device));
  return sms < device.processors ? int64_t{sms} : int64_t{1} << 20;
}

double Slowdown(int64_t most_blocks, const DeviceInfo& device) {
  return most_blocks < device.processors ? 8.0 * device.processors / most_blocks : 1;
}

Result<InnerCall> PlanFloating(const Problem& problem, const Gemm& gemm, const DeviceInfo& device,
                               int64_t workspace_limit) {
  const int rank = gemm.split_sizes == Gemm::kAbsent ? 2 : 3;
  KS_ASSIGN_OR_RETURN(Problem plain, Dequantized(problem, Gemm::kW, gemm.scales, rank));
  plain.attrs.erase("precision");
  NamedSpecs inputs;
  for (int i = 0; i < std::ssize(plain.inputs); ++i) {
    if (plain.has_input(i)) inputs[plain.op->inputs[i].name] = plain.input(i);
  }
  return InnerCall::Make(plain.op->name, inputs, plain.attrs, device, workspace_limit);
}

Result<Plan> PlanDequantizing(const Problem& problem, const Gemm& gemm, const DeviceInfo& device,
                              const PlanOptions& options) {
  const grouped::Params& shape = gemm.shape;
  if (shape.dtype == DType::kF16) return Decline("f16 cannot hold every weight");
  KS_ASSIGN_OR_RETURN(const int64_t most_blocks, MostBlocks(shape, device));
  const int64_t values = shape.groups * shape.n * shape.k;
  BufferLayout layout;
  const int64_t w_at = layout.Add(SizeOf(shape.dtype) * values);
  const int64_t x_at = layout.Add(gemm.rounds_x ? SizeOf(shape.dtype) * shape.rows * shape.k : 0);
  KS_ASSIGN_OR_RETURN(
      const InnerCall inner,
      PlanFloating(problem, gemm, device, options.workspace_limit - layout.bytes()));
  if (inner.kernel().priority == kPortablePriority) {
    return Decline("no kernel multiplies these sizes on the matrix units");
  }
  const int64_t inner_at = layout.Add(inner.workspace_bytes());
  gpu::Grid grid = gpu::StridingGrid(values / kRunLength);
  grid.blocks = std::min(grid.blocks, most_blocks);
  const auto kernel = gemm.format == Format::kFp8 ? DequantizeKernel<Format::kFp8>
                                                  : DequantizeKernel<Format::kMxfp4>;
  const auto launch = [=](const LaunchArgs& args) -> Status {
    std::array<void*, kMaxInputs> inputs = args.inputs;
    inputs[gemm.scales] = nullptr;
    inputs[Gemm::kW] = args.workspace_at<void>(w_at);
    KS_RETURN_IF_ERROR(gpu::Launch(kernel, grid, args.stream, gemm.WeightsIn(args),
                                   values / kRunLength, inputs[Gemm::kW], gemm.shape.dtype));
    if (gemm.rounds_x) {
      inputs[Gemm::kX] = args.workspace_at<void>(x_at);
      KS_RETURN_IF_ERROR(
          LaunchRoundToFp8(gemm.shape, inputs[Gemm::kX], gemm.shape.dtype, most_blocks, args));
    }
    return inner.Launch(args, inputs, args.outputs[0], inner_at);
  };
  const Cost moves = {.bytes = 2 * Slowdown(most_blocks, device) * static_cast<double>(inner_at)};
  return Plan{.config = inner.kernel().name,
              .workspace_bytes = layout.bytes(),
              .estimated_seconds = EstimateSeconds(moves, device, 1) + inner.estimated_seconds(),
              .launch = launch};
}

}  // namespace

Result<Plan> PlanStreaming(const Gemm& gemm, const DeviceInfo& device) {
  const grouped::Params& shape = gemm.shape;
  KS_ASSIGN_OR_RETURN(const int64_t most_blocks, MostBlocks(shape, device));
  const bool has_groups = gemm.split_sizes != Gemm::kAbsent;
  BufferLayout layout;
  const int64_t table_at = layout.Add(has_groups ? grouped::GroupTable::Bytes(shape.groups) : 0);
  const int64_t x_at = layout.Add(gemm.rounds_x ? 4 * shape.rows * shape.k : 0);
  const int64_t row_tiles = grouped::GroupTable::MaxTiles(shape.groups, shape.rows, kRows);
  const gpu::Grid grid = {std::min(row_tiles * CeilDiv(shape.n, kBlockColumns), most_blocks),
                          kThreads};
  const auto kernel =
      gemm.format == Format::kFp8 ? StreamKernel<Format::kFp8> : StreamKernel<Format::kMxfp4>;
  const auto launch = [=](const LaunchArgs& args) -> Status {
    Streamed s = {gemm,
                  gemm.WeightsIn(args),
                  args.inputs[Gemm::kX],
                  gemm.shape.dtype,
                  args.inputs[gemm.addend],
                  args.outputs[0],
                  {},
                  grouped::Padding::Of(gemm.shape, args.outputs[0])};
    if (has_groups) {
      s.table = {args.workspace_at<grouped::GroupStart>(table_at), gemm.shape.groups, kRows};
      KS_RETURN_IF_ERROR(
          grouped::LaunchFillTable(gemm.shape, args.inputs[gemm.split_sizes], s.table, args));
    }
    if (gemm.rounds_x) {
      void* const rounded = args.workspace_at<void>(x_at);
      KS_RETURN_IF_ERROR(LaunchRoundToFp8(gemm.shape, rounded, DType::kF32, most_blocks, args));
      s.x = rounded;
      s.x_dtype = DType::kF32;
    }
    return gpu::Launch(kernel, grid, args.stream, s);
  };
  // A short row still occupies all of its lanes, and a narrow matrix a whole block.
  const double reads = Slowdown(most_blocks, device) * static_cast<double>(row_tiles) *
                       static_cast<double>(RoundUp(shape.n, kBlockColumns)) *
                       static_cast<double>(shape.k + kLanes * kRunLength);
  return Plan{.config = "streaming",
              .workspace_bytes = layout.bytes(),
              .estimated_seconds =
                  EstimateSeconds({.flops = 2 * kRows * reads, .bytes = reads}, device, 0.2),
              .launch = launch};
}

bool RegisterDequantizing(const std::string& op, int scales, Gemm (*describe)(const Problem&)) {
  return RegisterKernel({
      .op = op,
      .name = op + ".dequantize",
      .doc = "Dequantises the weights into the workspace, then runs the device's best kernel.",
      .backend = gpu::kBackend,
      .priority = kPortablePriority + 1,
      .plan = [=](const Problem& problem, const DeviceInfo& device,
                  const PlanOptions& options) -> Result<Plan> {
        if (!problem.has_input(scales)) return Decline("it is for quantised weights");
        return PlanDequantizing(problem, describe(problem), device, options);
      },
      .priority_for =
          [=](const Problem& problem, const DeviceInfo& /*device*/) {
            // Writing a weight in 16 bits and reading it back costs about four streaming passes.
            if (!problem.has_input(scales)) return kPortablePriority - 1;
            const grouped::Params shape = describe(problem).shape;
            return kPortablePriority + (shape.rows > 4 * kRows * shape.groups ? 1 : -1);
          },
  });
}

}  // namespace kernelserve::quantized
