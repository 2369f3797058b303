// gemm.sm90_dequantize and grouped_gemm.sm90_dequantize: the Hopper GEMM on weights that it reads
// as they are stored.
#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "kernels/core/registry.h"
#include "kernels/lib/mxfp8/sm90/cost_model.h"
#include "kernels/lib/mxfp8/sm90/gemm.cuh"
#include "kernels/lib/quantized/schema.h"
#include "kernels/lib/quantized/sm90/plans.h"
#include "kernels/lib/quantized/sm90/stored_weights.cuh"
#include "kernels/lib/sm90/gemm/scheduler.cuh"
#include "kernels/lib/sm90/gemm/split_k.cuh"

namespace kernelserve::sm90::gemm::stored {
namespace {

// One compiled kernel serves both operators. It cuts an expert's rows in steps of kStep.
template <int kStep>
struct EitherScheduler {
  static constexpr int kLookahead = GroupedScheduler::kLookahead;
  using Shared = GroupedScheduler::Shared;

  DenseScheduler dense;
  PaddedScheduler groups;  // If it has a table.

  __device__ bool has_groups() const { return groups.table.starts != nullptr; }

  __device__ int Next(int index, Shared& shared) const {
    return has_groups() ? groups.Next(index, shared) : index + dense.clusters;
  }

  __device__ __forceinline__ WorkTile At(int index) const {
    return has_groups() ? groups.At<kStep>(index) : dense.At(index);
  }

  __device__ void ZeroPadding() const {
    if (has_groups()) groups.ZeroPadding();
  }
};

// A bias or a residual. The output's rows are a tile's columns.
template <int kWidth>
struct AddendEpilogue {
  const void* data = nullptr;
  int64_t pitch = 0;
  DType dtype = DType::kF32;

  __device__ void Prefetch(const WarpgroupTile& /*wg_tile*/) const {}

  __device__ __forceinline__ void Apply(Accumulators& accum, const WarpgroupTile& wg_tile) const {
    if (data == nullptr) return;
    ForEachSubtile<kWidth>(accum, wg_tile, [&](SubtileAccumulators& x, const WarpgroupTile& mine) {
      if (dtype == DType::kF32) return Add<float>(x, mine);
      dtype == DType::kF16 ? Add<gpu::Half>(x, mine) : Add<gpu::BFloat16>(x, mine);
    });
  }

 private:
  template <typename T>
  __device__ __forceinline__ void Add(SubtileAccumulators& x, const WarpgroupTile& mine) const {
    const T* const first = static_cast<const T*>(data) + mine.column * pitch + mine.row;
#pragma unroll
    for (int i = 0; i < kSubtileAccumulators; ++i) {
      const T* const at = first + WarpgroupTile::ColumnOf(i) * pitch + WarpgroupTile::RowOf(i);
      x[i] += gpu::ToFloat(mine.Holds(i) ? __ldg(at) : T());
    }
  }
};

__global__ void SplitKReduceKernel(const quantized::Gemm gemm, const float* partials, int splits,
                                   const void* addend, void* out) {
  const auto n = static_cast<int>(gemm.shape.n);
  ReduceSplits(partials, splits, gemm.shape.rows * n, [&](int index, float sum) {
    if (addend != nullptr) {
      sum += gpu::LoadFloat(addend, gemm.addend_dtype, gemm.addend_pitch == 0 ? index % n : index);
    }
    gpu::StoreFloat(out, gemm.shape.out_dtype, index, sum);
  });
}

// What differs between the two operators' launches.
struct Work {
  Tiling tiling;
  int box_rows;
  int64_t clusters;
  bool read_once;
  DenseScheduler dense = {};
  PaddedScheduler groups = {};
  float* partials = nullptr;  // If k is split, into tiling.splits parts.
};

Status LaunchWork(const quantized::Gemm& gemm, const Work& work, const LaunchArgs& args) {
  const grouped::Params& shape = gemm.shape;
  const bool split = work.partials != nullptr;
  KS_ASSIGN_OR_RETURN(
      const TmaOperand x,
      TmaOperand::Make(args.inputs[quantized::Gemm::kX], {Major::kK, shape.rows, shape.k},
                       work.box_rows, work.tiling.cluster_size, L2Hint::kNormal, Fetch::kTwoLines));
  KS_ASSIGN_OR_RETURN(const Destination destination,
                      Destination::Make(split ? work.partials : args.outputs[0],
                                        split ? DType::kF32 : shape.out_dtype, work.tiling.splits,
                                        shape.rows, shape.n, true));
  return WithPanels(work.tiling.width, [&]<int kPanels>() -> Status {
    KS_ASSIGN_OR_RETURN(const auto loader, Loader<kPanels>::Make(gemm.WeightsIn(args), shape.groups,
                                                                 x, work.read_once));
    const Gemm<EitherScheduler<Dispatcher<kPanels>::kStep>, Loader<kPanels>, Dispatcher<kPanels>,
               AddendEpilogue<kWidest<kPanels>>, EpilogueStore<kWidest<kPanels>>>
        kernel = {.loader = loader,
                  .destination = destination,
                  .layout = Stages(gemm.format, work.tiling.width),
                  .cluster_size = work.tiling.cluster_size,
                  .dispatcher = {gemm.format},
                  .scheduler = {work.dense, work.groups},
                  .epilogue = {split ? nullptr : args.inputs[gemm.addend], gemm.addend_pitch,
                               gemm.addend_dtype}};
    return LaunchGemm(kernel, work.clusters, true, args.stream);
  });
}

Result<Plan> PlanDense(const quantized::Gemm& gemm, const DeviceInfo& device,
                       const PlanOptions& options) {
  const ProblemShape shape = {.m = gemm.shape.rows, .n = gemm.shape.n, .k = gemm.shape.k};
  const auto [least, most] = std::minmax({shape.m, shape.n, shape.k});
  if (least == 0 || most > kMaxExtent) return Decline("it needs M, N and K from 1 to ", kMaxExtent);
  const Capacity capacity = {device.processors, 0, device.bytes_per_second};
  const Tiling tiling = ChooseScaledTiling(shape, capacity, options.config, options.workspace_limit,
                                           kCoarseWidthStep);
  const TileGrid grid = ScaledTileGrid(shape, tiling, capacity);
  KS_RETURN_IF_ERROR(CheckGrid(shape, grid));
  const auto launch = [=](const LaunchArgs& args) -> Status {
    Work work = {tiling, CeilDiv(std::min<int>(tiling.width, shape.m), tiling.cluster_size),
                 grid.clusters, grid.grid_columns == 1, DenseScheduler::For(shape, tiling, grid)};
    work.tiling.splits = grid.splits;
    if (grid.splits == 1) return LaunchWork(gemm, work, args);
    work.partials = args.workspace_at<float>(0);
    KS_RETURN_IF_ERROR(LaunchWork(gemm, work, args));
    return gpu::Launch(SplitKReduceKernel, SplitKGrid(shape), args.stream, gemm, work.partials,
                       grid.splits, args.inputs[gemm.addend], args.outputs[0]);
  };
  return Plan{.config = tiling.Name(),
              .workspace_bytes = PartialBytes(shape, grid),
              .estimated_seconds = ScaledCycles(shape, tiling, capacity) * 1e-9,
              .launch = launch};
}

Result<Plan> PlanGrouped(const quantized::Gemm& gemm, const DeviceInfo& device,
                         const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(const int sms, grouped::UsableSms(gemm.shape, device));
  const GroupedGrid grid = NamedGrid(ScaledGrid(gemm.shape, sms), options.config);
  KS_RETURN_IF_ERROR(grid.Check());
  const Tiling tiling = {grid.width, grid.cluster_size()};
  const auto launch = [=](const LaunchArgs& args) -> Status {
    const grouped::GroupTable table = grid.TableAt(args.workspace);
    KS_RETURN_IF_ERROR(
        grouped::LaunchFillTable(gemm.shape, args.inputs[gemm.split_sizes], table, args));
    Work work = {tiling, BoxRowsFor(grid), grid.clusters(), grid.ReadsWeightsOnce()};
    work.groups = {grid.Scheduler(table, PanelsFor(grid.width)),
                   grouped::Padding::Of(gemm.shape, args.outputs[0])};
    return LaunchWork(gemm, work, args);
  };
  return Plan{.config = tiling.Name(),
              .workspace_bytes = grouped::GroupTable::Bytes(gemm.shape.groups),
              .estimated_seconds = grid.EstimatedSeconds(),
              .launch = launch};
}

}  // namespace
}  // namespace kernelserve::sm90::gemm::stored

namespace kernelserve::sm90::gemm {

bool RegisterDequantizing(const std::string& op, int scales,
                          quantized::Gemm (*describe)(const Problem&)) {
  const bool dense = op == "gemm";
  const auto plan = [=](const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& options) -> Result<Plan> {
    if (!problem.has_input(scales)) return Decline("it is for quantised weights");
    const quantized::Gemm gemm = describe(problem);
    if (gemm.rounds_x) return Decline("it has no precision fp8");
    if (gemm.shape.dtype != DType::kBF16) return Decline("it needs bf16 activations");
    KS_ASSIGN_OR_RETURN(Plan made,
                        (dense ? stored::PlanDense : stored::PlanGrouped)(gemm, device, options));
    made.estimated_seconds += 2 * problem.cost.bytes / device.bytes_per_second;
    return made;
  };
  return RegisterKernel({op, op + ".sm90_dequantize",
                         "Dequantises the weights in the registers, for bf16 activations.",
                         Backend::kCuda, kArch, kTunedPriority - 1,
                         dense ? NamesOf(kScaledTilings) : NamesOf(kGroupedTilings), plan});
}

}  // namespace kernelserve::sm90::gemm
