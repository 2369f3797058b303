// gemm.sm90_fp8 and grouped_gemm.sm90_fp8: plans a problem, and assembles the FP8 GEMM for it.
#include <algorithm>
#include <array>
#include <span>

#include "kernels/core/registry.h"
#include "kernels/lib/quantized/schema.h"
#include "kernels/lib/quantized/sm90/fp8_gemm.cuh"
#include "kernels/lib/quantized/sm90/fp8_store.cuh"
#include "kernels/lib/quantized/sm90/plans.h"
#include "kernels/lib/sm90/gemm/scheduler.cuh"

namespace kernelserve::sm90::gemm::fp8 {
namespace {

template <typename Shape, typename Scheduler>
using PlainGemm = Fp8Gemm<Shape, Scheduler, PlainStore<Shape>>;
using Tall = TileShape<Units::kTall>;

// Swapped tiles are tall, and the others narrow.
constexpr std::array<Tiling, 7> kDenseTilings = {{
    {256, 2, Multicast::kB, true},
    {256, 1, Multicast::kB, true},
    {192, 2, Multicast::kB, true},
    {128, 2, Multicast::kB, true},
    {128, 1, Multicast::kB, true},
    {64, 1},
    {32, 1},
}};

__global__ void QuantizeRowsKernel(const Unquantized from, const Activations to) {
  from.Quantize([&](int row, int block, const BlockPart& part) { part.Store(to, row, block); });
}

Status LaunchQuantize(const grouped::Params& shape, const Activations& to, const LaunchArgs& args) {
  const auto from =
      Unquantized::Of(args.inputs[quantized::Gemm::kX], shape.dtype, shape.rows, shape.k);
  gpu::Grid grid = from.grid();
  // Nothing binds a block to a multiprocessor, so a share of them means that many blocks.
  if (shape.num_sms > 0) grid.blocks = std::min(grid.blocks, shape.num_sms);
  return gpu::Launch(QuantizeRowsKernel, grid, args.stream, from, to);
}

// In clock cycles, fitted to an H200. It leaves out what all tilings have in common.
double Cycles(const ProblemShape& shape, const Tiling& tiling, const Capacity& device) {
  constexpr double kBlockCycles = 200;
  constexpr double kLatencyCycles = 150;  // Of a unit's MMAs.
  constexpr double kTileCycles = 1000;
  const TileGrid grid = TileGrid::Of(shape, tiling, device);
  const double rows = std::min<int64_t>(shape.m, tiling.swapped ? tiling.width : kTileRows);
  const int width = tiling.swapped ? kTileRows : tiling.width;
  const int units = CeilDiv(static_cast<int>(rows), kConsumerRows);
  const double requests = rows / tiling.cluster_size + width;
  const double block = kBlockCycles + CeilDiv(units, kConsumers) * (kLatencyCycles + width) +
                       1.25 * units * width + 0.2 * requests;
  return CeilDiv(grid.items, grid.clusters) * (grid.k_blocks * block + kTileCycles) +
         300 * tiling.cluster_size;
}

Tiling ChooseDenseTiling(const ProblemShape& shape, const Capacity& device,
                         const std::string& config) {
  Tiling best = kDenseTilings[1];
  for (const Tiling& tiling : kDenseTilings) {
    if (tiling.Name() == config) return tiling;
    if (tiling.cluster_size <= device.processors &&
        Cycles(shape, tiling, device) < Cycles(shape, best, device)) {
      best = tiling;
    }
  }
  return best;
}

struct DenseLauncher {
  quantized::Gemm gemm;
  Tiling tiling;
  DenseScheduler scheduler;
  ActivationBuffers buffers;

  Status operator()(const LaunchArgs& args) const {
    if (tiling.swapped) return Launch<Tall>(args);
    return tiling.width == 64 ? Launch<TileShape<Units::kOne, 64>>(args)
                              : Launch<TileShape<Units::kOne, 32>>(args);
  }

  template <typename Shape>
  Status Launch(const LaunchArgs& args) const {
    const grouped::Params& shape = gemm.shape;
    const Activations activations = buffers.Bind(args);
    KS_RETURN_IF_ERROR(LaunchQuantize(shape, activations, args));
    const int tile_rows = Shape::kSwapped ? tiling.width : kTileRows;
    const int x_rows = RoundUp(std::min<int64_t>(shape.rows, tile_rows), kWidthStep);
    KS_ASSIGN_OR_RETURN(const TmaOperand x,
                        MakeOperand(activations.values, 1, shape.rows, shape.k,
                                    x_rows / tiling.cluster_size, tiling.cluster_size));
    KS_ASSIGN_OR_RETURN(const TmaOperand w,
                        MakeOperand(args.inputs[quantized::Gemm::kW], 1, shape.n, shape.k,
                                    Shape::kWidth, 1, shape.rows <= tile_rows));
    // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): it is filled in below.
    PlainGemm<Shape, DenseScheduler> kernel = {};
    kernel.loader = {Shape::kSwapped ? w : x, Shape::kSwapped ? x : w};
    kernel.layout = Shape::kSwapped
                        ? PlainStore<Shape>::Stages(kTileRows, RoundUp(x_rows, kConsumerRows))
                        : PlainStore<Shape>::Stages(x_rows, Shape::kWidth);
    kernel.cluster_size = tiling.cluster_size;
    kernel.scheduler = scheduler;
    kernel.scales = Scales::Of(activations, gemm.WeightsIn(args));
    KS_ASSIGN_OR_RETURN(kernel.destination,
                        Output::Make(args.outputs[0], shape.out_dtype, shape.rows, shape.n));
    kernel.destination.addend = args.inputs[gemm.addend];
    kernel.destination.addend_pitch = gemm.addend_pitch;
    kernel.destination.addend_dtype = gemm.addend_dtype;
    return LaunchGemm(kernel, scheduler.clusters, true, args.stream);
  }
};

Result<Plan> PlanDense(const quantized::Gemm& gemm, const DeviceInfo& device,
                       const std::string& config) {
  const ProblemShape shape = {
      .m = gemm.shape.rows, .n = gemm.shape.n, .k = gemm.shape.k, .element_bytes = 1};
  const Capacity capacity = {device.processors, 0, device.bytes_per_second};
  const Tiling tiling = ChooseDenseTiling(shape, capacity, config);
  const TileGrid grid = TileGrid::Of(shape, tiling, capacity);
  KS_RETURN_IF_ERROR(CheckGrid(shape, grid));
  BufferLayout workspace;
  const ActivationBuffers buffers(shape.m, shape.k, workspace);
  return Plan{
      .config = tiling.Name(),
      .workspace_bytes = workspace.bytes(),
      .estimated_seconds = Cycles(shape, tiling, capacity) * 1e-9,
      .launch = DenseLauncher{gemm, tiling, DenseScheduler::For(shape, tiling, grid), buffers}};
}

Result<Plan> PlanGrouped(const quantized::Gemm& gemm, const DeviceInfo& device,
                         const std::string& config) {
  const grouped::Params& shape = gemm.shape;
  KS_ASSIGN_OR_RETURN(const int sms, grouped::UsableSms(shape, device));
  const GroupedGrid grid = NamedGrid(ScaledGrid(shape, sms), config);
  KS_RETURN_IF_ERROR(grid.Check());
  BufferLayout workspace;
  workspace.Add(grouped::GroupTable::Bytes(shape.groups));
  const ActivationBuffers buffers(shape.rows, shape.k, workspace);
  const auto launch = [=](const LaunchArgs& args) -> Status {
    const grouped::GroupTable table = grid.TableAt(args.workspace);
    KS_RETURN_IF_ERROR(
        grouped::LaunchFillTable(gemm.shape, args.inputs[gemm.split_sizes], table, args));
    const GroupedCall call = {grid, table, buffers.Bind(args), gemm.WeightsIn(args)};
    KS_RETURN_IF_ERROR(LaunchQuantize(gemm.shape, call.x, args));
    return call.Launch(args.outputs[0], args.stream);
  };
  return Plan{.config = Tiling{grid.width, grid.cluster_size()}.Name(),
              .workspace_bytes = workspace.bytes(),
              .estimated_seconds = grid.EstimatedSeconds() / 2,
              .launch = launch};
}

}  // namespace

Status CheckSizes(const grouped::Params& shape) {
  if (shape.dtype != DType::kBF16 &&
      (shape.dtype != DType::kF16 || shape.out_dtype == DType::kF32)) {
    // The tensor cores' 14 bits would show in the result.
    return Decline("it needs bf16 activations, or f16 with a 16-bit output");
  }
  if (std::min({shape.groups, shape.rows, shape.n, shape.k}) == 0) {
    return Decline("it needs sizes of 1 or more");
  }
  if (shape.n % 8 != 0) return Decline("it needs N to be a multiple of 8");
  const int64_t lines = std::max(shape.rows, shape.groups * CeilDiv(shape.n, kFp8Block));
  if (std::max({shape.n, shape.k, lines * (shape.k / kFp8Block)}) > kMaxExtent) {
    return Decline("it needs N, K and each operand's number of scales to be at most ", kMaxExtent);
  }
  return {};
}

Status GroupedCall::Launch(void* out, Stream* stream) const {
  const grouped::Params& shape = grid.params;
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): it is filled in below.
  PlainGemm<Tall, InUnits<PaddedScheduler>> kernel = {};
  KS_RETURN_IF_ERROR(Describe(kernel));
  KS_ASSIGN_OR_RETURN(kernel.loader.a, MakeOperand(w.values, shape.groups, shape.n, shape.k,
                                                   kTileRows, 1, grid.ReadsWeightsOnce()));
  kernel.layout = PlainStore<Tall>::Stages(kTileRows, grid.width);
  kernel.scheduler = {{Scheduler(), grouped::Padding::Of(shape, out)}};
  KS_ASSIGN_OR_RETURN(kernel.destination, Output::Make(out, shape.out_dtype, shape.rows, shape.n));
  return LaunchGemm(kernel, grid.clusters(), true, stream);
}

}  // namespace kernelserve::sm90::gemm::fp8

namespace kernelserve::sm90::gemm {

bool RegisterFp8(const std::string& op, int scales, quantized::Gemm (*describe)(const Problem&)) {
  const bool dense = op == "gemm";
  // The last grouped tiling is narrower than a unit.
  const auto configs =
      dense ? NamesOf(fp8::kDenseTilings) : NamesOf(std::span(kGroupedTilings).first(4));
  const auto plan = [=](const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& options) -> Result<Plan> {
    if (!quantized::RoundsActivations(problem)) return Decline("it takes no precision but fp8");
    const quantized::Gemm gemm = describe(problem);
    KS_RETURN_IF_ERROR(fp8::CheckSizes(gemm.shape));
    KS_ASSIGN_OR_RETURN(Plan made,
                        (dense ? fp8::PlanDense : fp8::PlanGrouped)(gemm, device, options.config));
    made.estimated_seconds += 2 * problem.cost.bytes / device.bytes_per_second;
    return made;
  };
  return RegisterKernel({op, op + ".sm90_fp8",
                         "Quantises the activations, and multiplies on the FP8 tensor cores.",
                         Backend::kCuda, kArch, kTunedPriority, configs, plan});
}

}  // namespace kernelserve::sm90::gemm
