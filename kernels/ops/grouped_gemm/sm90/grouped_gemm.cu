// grouped_gemm.sm90: the Hopper GEMM, with a scheduler that reads the experts' sizes.
//
// The rows of x become the tiles' columns, whose number can be any multiple of 16. A ragged expert
// then wastes 8 rows of MMA work on average, not 64.
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/grouped/group_table.h"
#include "kernels/lib/grouped/sm90/scheduler.cuh"
#include "kernels/lib/sm90/gemm/epilogue.cuh"
#include "kernels/lib/sm90/gemm/loader.cuh"
#include "kernels/lib/sm90/gemm/mma.cuh"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::sm90::gemm {
namespace {

using grouped::GroupTable;
using grouped::Params;
using enum grouped_gemm::Input;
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

Result<Plan> PlanGrouped(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  KS_RETURN_IF_ERROR(quantized::DeclineIfGiven(problem, grouped_gemm::kWScale));
  const Params params = grouped_gemm::ParamsOf(problem);
  KS_ASSIGN_OR_RETURN(const int sms, grouped::UsableSms(params, device));
  if (params.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  const bool paired = ChoosePair(params, sms, options.config);
  const GroupedGrid grid = {params, kMaxWidth, paired, sms};
  KS_RETURN_IF_ERROR(grid.Check());
  const OperandLayout w = {Major::kK, params.n, params.k, params.groups};
  const OperandLayout x = {Major::kK, params.rows, params.k};
  BufferLayout workspace;
  workspace.Add(GroupTable::Bytes(params.groups));
  const int64_t w_at = workspace.Add(w.repacked_bytes());
  const int64_t x_at = workspace.Add(x.repacked_bytes());

  const auto launch = [=](const LaunchArgs& args) -> Status {
    const auto operand = [&](int input, const OperandLayout& layout, int64_t at, int box_rows,
                             int sharers) -> Result<TmaOperand> {
      KS_ASSIGN_OR_RETURN(const void* data, Repacked(args.inputs[input], layout,
                                                     args.workspace_at<void>(at), args.stream));
      return TmaOperand::Make(data, layout, box_rows, sharers, L2Hint::kNormal, Fetch::kTwoLines);
    };
    const GroupTable table = grid.TableAt(args.workspace);
    GroupedGemm kernel = {
        .layout = StageLayout::For(kTileRows, kMaxWidth),
        .cluster_size = grid.cluster_size(),
        .dispatcher = {params.dtype, Major::kK, Major::kK},
        .scheduler = {grid.Scheduler(table), grouped::Padding::Of(params, args.outputs[0])},
    };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
    KS_ASSIGN_OR_RETURN(kernel.loader.a, operand(kW, w, w_at, kTileRows, 1));
    KS_ASSIGN_OR_RETURN(kernel.loader.b, operand(kX, x, x_at, kBoxRows, grid.cluster_size()));
    KS_ASSIGN_OR_RETURN(kernel.destination, Destination::Make(args.outputs[0], params.out_dtype, 1,
                                                              params.rows, params.n, true));
    KS_RETURN_IF_ERROR(grouped::LaunchFillTable(params, args.inputs[kSplitSizes], table, args));
    return LaunchGemm(kernel, grid.clusters(), true, args.stream);
  };
  return Plan{.config = paired ? kPair : kSingle,
              .workspace_bytes = workspace.bytes(),
              .estimated_seconds =
                  grid.EstimatedSeconds() + 4.0 * workspace.bytes() / device.bytes_per_second,
              .launch = launch};
}

const bool kRegistered = gpu::RegisterSm90Kernel(
    "grouped_gemm", "One persistent TMA and wgmma kernel for all experts, for f16 and bf16.",
    PlanGrouped, {kPair, kSingle});

}  // namespace
}  // namespace kernelserve::sm90::gemm
