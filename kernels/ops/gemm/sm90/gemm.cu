// gemm.sm90 and gemm.sm90_tf32: plans a problem, and assembles the product for it.
#include <cstdlib>
#include <type_traits>
#include <utility>

#include "kernels/backends/gpu/gpu_stream.h"
#include "kernels/core/registry.h"
#include "kernels/ops/gemm/sm90/dense_scheduler.cuh"
#include "kernels/ops/gemm/sm90/fused_epilogue.cuh"
#include "kernels/ops/gemm/sm90/product.cuh"
#include "kernels/ops/gemm/sm90/sum_splits.cuh"
#include "kernels/ops/gemm/sm90/tf32.cuh"
#include "kernels/ops/gemm/sm90/tiling.h"

namespace kernelserve::sm90::matmul {
namespace {

using gemm::Params;
using DenseProduct = Product<DenseScheduler, TmaLoader<kBlockK>, Multiplier<true>, FusedEpilogue>;
using Tf32Product =
    Product<DenseScheduler, TmaLoader<kTf32Depth>, Tf32Multiplier, FusedEpilogue, FloatWriter>;

// One operand's part of the plan.
struct Side {
  int input;
  OperandLayout layout;
  std::array<int64_t, gemm::kMaxBatchRank> batch_strides;  // In matrices.
  int tile_rows;                                           // Loaded, in whole boxes.
  int box_rows;
  int sharers;
  bool read_once;
  int64_t scratch_offset;

  Result<Source> Prepare(const LaunchArgs& args) const {
    KS_ASSIGN_OR_RETURN(
        const void* data,
        Repacked(args.inputs[input], layout, args.workspace_at<void>(scratch_offset), args.stream));
    return Source::Make(data, layout, box_rows, sharers,
                        read_once ? L2Hint::kEvictFirst : L2Hint::kNormal,
                        read_once ? Fetch::kTwoLines : Fetch::kOneLine);
  }
};

// `readers` is the number of clusters that load each of its tiles.
Side PlanSide(const Params& params, int input, bool on_right, int tile_rows, int sharers,
              int64_t readers, BufferLayout& workspace) {
  const bool is_a = input == gemm::kA;
  const bool given_k_major = is_a ? !params.trans_a : params.trans_b;
  const bool transposes = !given_k_major && on_right && params.dtype == DType::kF32;
  const bool k_major = given_k_major || transposes;
  Side side = {.input = input,
               .layout = {k_major ? Major::kK : Major::kMN, is_a ? params.m : params.n, params.k},
               .sharers = sharers};
  side.layout.element_bytes = SizeOf(params.dtype);
  side.layout.transposes = transposes;
  for (int axis = 0; axis < params.batch_rank; ++axis) {
    side.batch_strides[axis] =
        (is_a ? params.a : params.b).batch[axis] / (side.layout.rows * params.k);
    side.layout.matrices += side.batch_strides[axis] * (params.batch_shape[axis] - 1);
  }
  const int rows = std::min<int64_t>(tile_rows, side.layout.rows);
  side.box_rows = k_major ? CeilDiv(rows, sharers) : BlockDepth(SizeOf(params.dtype));
  side.tile_rows = RoundUp(rows, side.box_rows);
  side.read_once = readers == 1 && side.layout.matrices == params.batch;
  side.scratch_offset = workspace.Add(side.layout.repacked_bytes());
  return side;
}

DenseScheduler PlanScheduler(const Params& params, const Tiling& tiling, const TileGrid& grid,
                             const Side& left, const Side& right) {
  DenseScheduler scheduler = DenseScheduler::For(params, tiling, grid);
  for (int axis = 0; axis < params.batch_rank; ++axis) {
    scheduler.batch_axes[axis].left_stride = left.batch_strides[axis];
    scheduler.batch_axes[axis].right_stride = right.batch_strides[axis];
  }
  return scheduler;
}

__global__ void CheckCIndexKernel(const Params params, const gemm::Pointers pointers) {
  gemm::CheckCIndex(params, pointers);
}

template <typename P>
class Launcher {
 public:
  Launcher(const Params& params, const Tiling& tiling, const TileGrid& grid)
      : params_(params), tiling_(tiling), grid_(grid) {
    left_ = PlanSide(params, tiling.swapped ? gemm::kB : gemm::kA, false, kTileRows,
                     tiling.cluster_columns(), grid.cell_columns, workspace_);
    right_ = PlanSide(params, tiling.swapped ? gemm::kA : gemm::kB, true, tiling.width,
                      tiling.cluster_rows(), grid.cell_rows, workspace_);
    partials_offset_ = workspace_.Add(PartialBytes(params, grid));
  }

  int64_t workspace_bytes() const { return workspace_.bytes(); }

  Status operator()(const LaunchArgs& args) const {
    if (params_.has_c_index) {
      KS_RETURN_IF_ERROR(
          gpu::Launch(CheckCIndexKernel, {1, 1024}, args.stream, params_, gemm::PointersOf(args)));
    }
    const bool split = grid_.splits > 1;
    float* const partials = args.workspace_at<float>(partials_offset_);
    const FusedEpilogue epilogue(params_, args, tiling_.swapped);
    P product = {
        .layout = StageLayout::For(left_.tile_rows, right_.tile_rows),
        .cluster_size = tiling_.cluster_size,
        .multiplier = {params_.dtype, left_.layout.major, right_.layout.major},
        .scheduler = PlanScheduler(params_, tiling_, grid_, left_, right_),
        .epilogue = split ? FusedEpilogue() : epilogue,
    };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
    KS_ASSIGN_OR_RETURN(product.loader.left, left_.Prepare(args));
    KS_ASSIGN_OR_RETURN(product.loader.right, right_.Prepare(args));
    KS_ASSIGN_OR_RETURN(
        product.destination,
        Destination::Make(split ? partials : args.outputs[0],
                          split ? DType::kF32 : params_.out_dtype, grid_.splits * params_.batch,
                          params_.m, params_.n, tiling_.swapped));
    const bool follows_a_pass = params_.has_c_index || partials_offset_ > 0;
    KS_RETURN_IF_ERROR(LaunchProduct(product, grid_.clusters, follows_a_pass, args.stream));
    return split ? LaunchSumSplits(params_, partials, grid_.splits, epilogue.active(), args)
                 : Status();
  }

 private:
  Params params_;
  Tiling tiling_;
  TileGrid grid_;
  BufferLayout workspace_;
  Side left_;
  Side right_;
  int64_t partials_offset_;
};

Capacity CapacityOf(const DeviceInfo& device) {
  // Asked once, as a process serves one GPU. Only the speed depends on the answer.
  static const int quads = [&] {
    const int index = std::stoi(device.id.substr(device.id.find(':') + 1));
    return gpu::SelectDevice(index).ok() ? ResidentClusters<DenseProduct>(4) : 0;
  }();
  return {device.processors, quads, device.bytes_per_second};
}

template <typename P>
Result<Plan> PlanProduct(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  const Params params = gemm::FoldBatchIntoRows(gemm::ParamsOf(problem));
  if constexpr (std::is_same_v<P, Tf32Product>) {
    if (!params.allow_tf32 || params.out_dtype != DType::kF32) {
      return Decline("it needs f32 input and output, and precision=tf32");
    }
  } else if (params.dtype == DType::kF32) {
    return Decline("it needs f16 or bf16 input");
  }
  if (params.empty() || params.k == 0) return Decline("it needs sizes of 1 or more");
  if (std::max({params.m, params.n, params.k}) > kMaxExtent) {
    return Decline("it needs M, N and K of at most ", kMaxExtent);
  }
  const Capacity capacity = CapacityOf(device);
  const Tiling tiling = ChooseTiling(params, capacity, options);
  const TileGrid grid = TileGrid::Of(params, tiling, capacity);
  KS_RETURN_IF_ERROR(CheckGrid(params, grid));
  const Launcher<P> launcher(params, tiling, grid);
  // The model leaves out the copies and the epilogue.
  const double traffic = problem.cost.bytes + 2.0 * launcher.workspace_bytes();
  return Plan{
      .config = tiling.Name(),
      .workspace_bytes = launcher.workspace_bytes(),
      .estimated_seconds =
          2 * (ModelSeconds(params, tiling, capacity) + traffic / device.bytes_per_second),
      .launch = launcher,
  };
}

// cuBLASLt goes first where it is the faster. This kernel is still far ahead of the portable one.
int PriorityFor(const Problem& problem, const DeviceInfo& device) {
  const Params params = gemm::FoldBatchIntoRows(gemm::ParamsOf(problem));
  return RivalsLibrary(params, device.processors) ? kTunedPriority : kVendorPriority - 1;
}

const bool kRegistered = RegisterKernel({
    .op = "gemm",
    .name = "gemm.sm90",
    .doc = "Persistent TMA and wgmma kernel for f16 and bf16, with the epilogue fused.",
    .backend = Backend::kCuda,
    .arch = kArch,
    .priority = kTunedPriority,
    .configs = TilingNames(),
    .plan = PlanProduct<DenseProduct>,
    .priority_for = PriorityFor,
});

const bool kTf32Registered = RegisterKernel({
    .op = "gemm",
    .name = "gemm.sm90_tf32",
    .doc = "gemm.sm90 for f32 factors, rounded to TF32.",
    .backend = Backend::kCuda,
    .arch = kArch,
    .priority = kTunedPriority,
    .configs = TilingNames(),
    .plan = PlanProduct<Tf32Product>,
    .priority_for = PriorityFor,
});

}  // namespace
}  // namespace kernelserve::sm90::matmul
