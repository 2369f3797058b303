// grouped_gemm.sm90: the Hopper GEMM, with a scheduler that reads the experts' sizes.
//
// The rows of x become the tiles' columns, whose number can be any multiple of 16. A ragged expert
// then wastes 8 rows of MMA work on average, not 64.
#include "kernels/core/registry.h"
#include "kernels/lib/grouped/fill_table.h"
#include "kernels/lib/grouped/sm90/scheduler.cuh"
#include "kernels/lib/sm90/gemm/epilogue.cuh"
#include "kernels/lib/sm90/gemm/loader.cuh"
#include "kernels/lib/sm90/gemm/mma.cuh"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::sm90::matmul {
namespace {

using grouped::GroupTable;
using grouped::Params;
using GroupedGemm =
    Gemm<PaddedScheduler, TmaLoader<kBlockK>, SmemDispatcher<false>, NoEpilogue, EpilogueStore<>>;

constexpr const char* kSingle = "128x256";
constexpr const char* kPair = "128x256_2x1";
constexpr int kBoxRows = 32;

// Whether two blocks should share each tile of x. Only the mean size of an expert is known here.
bool ChoosePair(const Params& params, int sms, const std::string& config) {
  if (!config.empty()) return config == kPair;
  return sms > 1 && params.n > kTileRows && params.rows > params.groups * kWidthStep;
}

class Launcher {
 public:
  Launcher(const Params& params, const GroupedGrid& grid)
      : params_(params),
        grid_(grid),
        w_{Major::kK, params.n, params.k, params.groups},
        x_{Major::kK, params.rows, params.k} {
    workspace_.Add(GroupTable::Bytes(params.groups));
    w_offset_ = workspace_.Add(w_.repacked_bytes());
    x_offset_ = workspace_.Add(x_.repacked_bytes());
  }

  int64_t workspace_bytes() const { return workspace_.bytes(); }

  Status operator()(const LaunchArgs& args) const {
    const GroupTable table = grid_.TableAt(args.workspace);
    GroupedGemm kernel = {
        .layout = StageLayout::For(kTileRows, kMaxWidth),
        .cluster_size = grid_.cluster_size(),
        .dispatcher = {params_.dtype, Major::kK, Major::kK},
        .scheduler = {grid_.Scheduler(table), grouped::Padding::Of(params_, args.outputs[0])},
    };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
    KS_ASSIGN_OR_RETURN(kernel.loader, PrepareLoader(args));
    KS_ASSIGN_OR_RETURN(kernel.destination, Destination::Make(args.outputs[0], params_.out_dtype, 1,
                                                              params_.rows, params_.n, true));
    KS_RETURN_IF_ERROR(
        grouped::LaunchFillTable(params_, args.inputs[grouped_gemm::kSplitSizes], table, args));
    return LaunchGemm(kernel, grid_.clusters(), true, args.stream);
  }

 private:
  Result<TmaLoader<kBlockK>> PrepareLoader(const LaunchArgs& args) const {
    KS_ASSIGN_OR_RETURN(const void* w, Repacked(args.inputs[grouped_gemm::kW], w_,
                                                args.workspace_at<void>(w_offset_), args.stream));
    KS_ASSIGN_OR_RETURN(const void* x, Repacked(args.inputs[grouped_gemm::kX], x_,
                                                args.workspace_at<void>(x_offset_), args.stream));
    TmaLoader<kBlockK> loader;
    KS_ASSIGN_OR_RETURN(loader.a,
                        TmaOperand::Make(w, w_, kTileRows, 1, L2Hint::kNormal, Fetch::kTwoLines));
    KS_ASSIGN_OR_RETURN(loader.b, TmaOperand::Make(x, x_, kBoxRows, grid_.cluster_size(),
                                                   L2Hint::kNormal, Fetch::kTwoLines));
    return loader;
  }

  Params params_;
  GroupedGrid grid_;
  OperandLayout w_;
  OperandLayout x_;
  BufferLayout workspace_;
  int64_t w_offset_;
  int64_t x_offset_;
};

Result<Plan> PlanGrouped(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  const Params params = grouped_gemm::ParamsOf(problem);
  KS_ASSIGN_OR_RETURN(const int sms, grouped::UsableSms(params, device));
  if (params.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  const bool paired = ChoosePair(params, sms, options.config);
  const GroupedGrid grid = {params, kMaxWidth, paired, sms};
  KS_RETURN_IF_ERROR(grid.Check());
  const Launcher launcher(params, grid);
  return Plan{.config = paired ? kPair : kSingle,
              .workspace_bytes = launcher.workspace_bytes(),
              .estimated_seconds = grid.EstimatedSeconds() +
                                   4.0 * launcher.workspace_bytes() / device.bytes_per_second,
              .launch = launcher};
}

const bool kRegistered = RegisterKernel({
    .op = "grouped_gemm",
    .name = "grouped_gemm.sm90",
    .doc = "One persistent TMA and wgmma kernel for all experts, for f16 and bf16.",
    .backend = Backend::kCuda,
    .arch = kArch,
    .priority = kTunedPriority,
    .configs = {kPair, kSingle},
    .plan = PlanGrouped,
});

}  // namespace
}  // namespace kernelserve::sm90::matmul
