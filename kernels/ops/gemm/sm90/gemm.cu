// gemm.sm90 and gemm.sm90_tf32: plans a problem, and assembles the GEMM for it.
#include <cstdlib>
#include <type_traits>
#include <utility>

#include "kernels/backends/gpu/gpu_stream.h"
#include "kernels/core/registry.h"
#include "kernels/lib/sm90/gemm/loader.cuh"
#include "kernels/lib/sm90/gemm/scheduler.cuh"
#include "kernels/lib/sm90/gemm/split_k.cuh"
#include "kernels/ops/gemm/sm90/cost_model.h"
#include "kernels/ops/gemm/sm90/fused_epilogue.cuh"
#include "kernels/ops/gemm/sm90/tf32.cuh"

namespace kernelserve::sm90::gemm {
namespace {

using op::Params;
using DenseGemm =
    Gemm<DenseScheduler, TmaLoader<kBlockK>, SmemDispatcher<true>, FusedEpilogue, EpilogueStore<>>;
using Tf32Gemm =
    Gemm<DenseScheduler, TmaLoader<kTf32Depth>, Tf32Dispatcher, FusedEpilogue, F32Store>;

// The plan for the kernel's operand A or B. A swapped tiling makes A of the input b, and B of a.
struct OperandPlan {
  int input;
  OperandLayout layout;
  std::array<int64_t, op::kMaxBatchRank> batch_strides;  // In matrices.
  int tile_rows;                                         // Loaded, in whole boxes.
  int box_rows;
  int sharers;
  bool read_once;
  int64_t scratch_offset;

  Result<TmaOperand> Prepare(const LaunchArgs& args) const {
    KS_ASSIGN_OR_RETURN(
        const void* data,
        Repacked(args.inputs[input], layout, args.workspace_at<void>(scratch_offset), args.stream));
    return TmaOperand::Make(data, layout, box_rows, sharers,
                            read_once ? L2Hint::kEvictFirst : L2Hint::kNormal,
                            read_once ? Fetch::kTwoLines : Fetch::kOneLine);
  }
};

// `readers` is the number of clusters that load each of its tiles.
OperandPlan PlanOperand(const Params& params, int input, bool is_mma_b, int tile_rows, int sharers,
                        int64_t readers, BufferLayout& workspace) {
  const bool is_a = input == op::kA;
  const bool given_k_major = is_a ? !params.trans_a : params.trans_b;
  const bool transposes = !given_k_major && is_mma_b && params.dtype == DType::kF32;
  const bool k_major = given_k_major || transposes;
  OperandPlan plan = {
      .input = input,
      .layout = {k_major ? Major::kK : Major::kMN, is_a ? params.m : params.n, params.k},
      .sharers = sharers};
  plan.layout.element_bytes = SizeOf(params.dtype);
  plan.layout.transposes = transposes;
  for (int axis = 0; axis < params.batch_rank; ++axis) {
    plan.batch_strides[axis] =
        (is_a ? params.a : params.b).batch[axis] / (plan.layout.rows * params.k);
    plan.layout.matrices += plan.batch_strides[axis] * (params.batch_shape[axis] - 1);
  }
  const int rows = std::min<int64_t>(tile_rows, plan.layout.rows);
  plan.box_rows = k_major ? CeilDiv(rows, sharers) : BlockDepth(SizeOf(params.dtype));
  plan.tile_rows = RoundUp(rows, plan.box_rows);
  plan.read_once = readers == 1 && plan.layout.matrices == params.batch;
  plan.scratch_offset = workspace.Add(plan.layout.repacked_bytes());
  return plan;
}

DenseScheduler PlanScheduler(const Params& params, const Tiling& tiling, const TileGrid& grid,
                             const OperandPlan& a, const OperandPlan& b) {
  DenseScheduler scheduler = DenseScheduler::For(ShapeOf(params), tiling, grid);
  scheduler.batch_rank = params.batch_rank;
  for (int axis = 0; axis < params.batch_rank; ++axis) {
    scheduler.batch_axes[axis].size = params.batch_shape[axis];
    scheduler.batch_axes[axis].a_stride = a.batch_strides[axis];
    scheduler.batch_axes[axis].b_stride = b.batch_strides[axis];
  }
  return scheduler;
}

__global__ void CheckCIndexKernel(const Params params, const op::Pointers pointers) {
  op::CheckCIndex(params, pointers);
}

__global__ void SplitKReduceKernel(const Params params, const op::Pointers pointers,
                                   const float* partials, int splits, bool has_epilogue) {
  ReduceSplits(partials, splits, params.batch * params.m * params.n, [&](int index, float value) {
    if (has_epilogue) {
      const int line = index / static_cast<int>(params.n);
      const int batch = line / static_cast<int>(params.m);
      value = op::Finish(params, pointers, op::OffsetsOf(params, pointers, batch),
                         line - batch * params.m, index - line * params.n, value);
    }
    gpu::StoreFloat(pointers.out, params.out_dtype, index, value);
  });
}

template <typename G>
class Launcher {
 public:
  Launcher(const Params& params, const Tiling& tiling, const TileGrid& grid)
      : params_(params), tiling_(tiling), grid_(grid) {
    mma_a_ = PlanOperand(params, tiling.swapped ? op::kB : op::kA, false, kTileRows,
                         tiling.cluster_columns(), grid.grid_columns, workspace_);
    mma_b_ = PlanOperand(params, tiling.swapped ? op::kA : op::kB, true, tiling.width,
                         tiling.cluster_rows(), grid.grid_rows, workspace_);
    partials_offset_ = workspace_.Add(PartialBytes(ShapeOf(params), grid));
  }

  int64_t workspace_bytes() const { return workspace_.bytes(); }

  Status operator()(const LaunchArgs& args) const {
    if (params_.has_c_index) {
      KS_RETURN_IF_ERROR(
          gpu::Launch(CheckCIndexKernel, {1, 1024}, args.stream, params_, op::PointersOf(args)));
    }
    const bool split = grid_.splits > 1;
    float* const partials = args.workspace_at<float>(partials_offset_);
    const FusedEpilogue epilogue(params_, args, tiling_.swapped);
    G kernel = {
        .layout = StageLayout::For(mma_a_.tile_rows, mma_b_.tile_rows),
        .cluster_size = tiling_.cluster_size,
        .dispatcher = {params_.dtype, mma_a_.layout.major, mma_b_.layout.major},
        .scheduler = PlanScheduler(params_, tiling_, grid_, mma_a_, mma_b_),
        .epilogue = split ? FusedEpilogue() : epilogue,
    };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
    KS_ASSIGN_OR_RETURN(kernel.loader.a, mma_a_.Prepare(args));
    KS_ASSIGN_OR_RETURN(kernel.loader.b, mma_b_.Prepare(args));
    KS_ASSIGN_OR_RETURN(
        kernel.destination,
        Destination::Make(split ? partials : args.outputs[0],
                          split ? DType::kF32 : params_.out_dtype, grid_.splits * params_.batch,
                          params_.m, params_.n, tiling_.swapped));
    const bool follows_a_pass = params_.has_c_index || partials_offset_ > 0;
    KS_RETURN_IF_ERROR(LaunchGemm(kernel, grid_.clusters, follows_a_pass, args.stream));
    if (!split) return {};
    return gpu::Launch(SplitKReduceKernel, SplitKGrid(ShapeOf(params_)), args.stream, params_,
                       op::PointersOf(args), partials, grid_.splits, epilogue.active());
  }

 private:
  Params params_;
  Tiling tiling_;
  TileGrid grid_;
  BufferLayout workspace_;
  OperandPlan mma_a_;
  OperandPlan mma_b_;
  int64_t partials_offset_;
};

Capacity CapacityOf(const DeviceInfo& device) {
  // Asked once, as a process serves one GPU. Only the speed depends on the answer.
  static const int quads = [&] {
    const int index = std::stoi(device.id.substr(device.id.find(':') + 1));
    return gpu::SelectDevice(index).ok() ? ResidentClusters<DenseGemm>(4) : 0;
  }();
  return {device.processors, quads, device.bytes_per_second};
}

template <typename G>
Result<Plan> PlanGemm(const Problem& problem, const DeviceInfo& device,
                      const PlanOptions& options) {
  KS_RETURN_IF_ERROR(quantized::DeclineIfGiven(problem, op::kBScale));
  const Params params = op::FoldBatchIntoRows(op::ParamsOf(problem));
  if constexpr (std::is_same_v<G, Tf32Gemm>) {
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
  const TileGrid grid = TileGrid::Of(ShapeOf(params), tiling, capacity);
  KS_RETURN_IF_ERROR(CheckGrid(ShapeOf(params), grid));
  const Launcher<G> launcher(params, tiling, grid);
  // The model leaves out the copies and the epilogue.
  const double traffic = problem.cost.bytes + 2.0 * launcher.workspace_bytes();
  return Plan{
      .config = tiling.Name(),
      .workspace_bytes = launcher.workspace_bytes(),
      .estimated_seconds =
          2 * (ModelSeconds(ShapeOf(params), tiling, capacity) + traffic / device.bytes_per_second),
      .launch = launcher,
  };
}

// cuBLASLt goes first where it is the faster. This kernel is still far ahead of the portable one.
int PriorityFor(const Problem& problem, const DeviceInfo& device) {
  const Params params = op::FoldBatchIntoRows(op::ParamsOf(problem));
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
    .plan = PlanGemm<DenseGemm>,
    .priority_for = PriorityFor,
});

const bool kTf32Registered = RegisterKernel({
    .op = "gemm",
    .name = "gemm.sm90_tf32",
    .doc = "gemm.sm90 for f32 operands, rounded to TF32.",
    .backend = Backend::kCuda,
    .arch = kArch,
    .priority = kTunedPriority,
    .configs = TilingNames(),
    .plan = PlanGemm<Tf32Gemm>,
    .priority_for = PriorityFor,
});

}  // namespace
}  // namespace kernelserve::sm90::gemm
