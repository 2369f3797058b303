// grouped_gemm.sm90: gemm.sm90's product, with a scheduler that reads the experts' sizes.
//
// The rows of x become the tiles' columns, whose number can be any multiple of 16. A ragged expert
// then wastes 8 rows of MMA work on average, not 64.
#include "kernels/core/registry.h"
#include "kernels/ops/gemm/sm90/product.cuh"
#include "kernels/ops/grouped_gemm/op.h"
#include "kernels/ops/grouped_gemm/scan.h"
#include "kernels/ops/grouped_gemm/sm90/grouped_scheduler.cuh"

namespace kernelserve::sm90::matmul {
namespace {

using grouped_gemm::GroupTable;
using grouped_gemm::Params;
using GroupedProduct = Product<GroupedScheduler, TmaLoader, Multiplier<false>, NoEpilogue>;

constexpr const char* kSingle = "128x256";
constexpr const char* kPair = "128x256_2x1";
constexpr uint32_t kBand = 8;  // Tiles of an expert's rows.
constexpr int kBoxRows = 32;

// Whether two blocks should share each tile of x. Only the mean size of an expert is known here.
bool ChoosePair(const Params& params, int sms, const std::string& config) {
  if (!config.empty()) return config == kPair;
  return sms > 1 && params.n > kTileRows && params.rows > params.groups * kWidthStep;
}

class Launcher {
 public:
  Launcher(const Params& params, bool paired, int sms)
      : params_(params),
        paired_(paired),
        w_{Major::kK, params.n, params.k, params.groups},
        x_{Major::kK, params.rows, params.k},
        cell_rows_(CeilDiv(params.n, kTileRows * cluster_size())),
        clusters_(std::min<int64_t>(max_items(), sms / cluster_size())) {
    workspace_.Add(GroupTable::Bytes(params.groups));
    w_offset_ = workspace_.Add(w_.repacked_bytes());
    x_offset_ = workspace_.Add(x_.repacked_bytes());
  }

  int64_t workspace_bytes() const { return workspace_.bytes(); }

  int64_t max_items() const {
    return GroupTable::MaxTiles(params_.groups, params_.rows, kMaxWidth) * cell_rows_;
  }

  // As if every tile were of the greatest width.
  double EstimatedSeconds(const DeviceInfo& device) const {
    constexpr double kStepSeconds = 1e-6;  // For a k-block, or a square of the output.
    const double steps = CeilDiv(params_.k, kBlockK) + kSquares;
    return CeilDiv(max_items(), clusters_) * steps * kStepSeconds +
           4.0 * workspace_bytes() / device.bytes_per_second;
  }

  Status operator()(const LaunchArgs& args) const {
    const GroupTable table = {args.workspace_at<grouped_gemm::GroupStart>(0), params_.groups,
                              kMaxWidth};
    GroupedProduct product = {
        .layout = StageLayout::For(kTileRows, kMaxWidth),
        .cluster_size = cluster_size(),
        .multiplier = {params_.dtype, Major::kK, Major::kK},
        .scheduler = {table, static_cast<int>(params_.n), static_cast<uint32_t>(cell_rows_), kBand,
                      static_cast<int>(CeilDiv(params_.k, kBlockK)), static_cast<int>(clusters_),
                      paired_},
    };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
    KS_ASSIGN_OR_RETURN(product.loader, PrepareLoader(args));
    KS_ASSIGN_OR_RETURN(product.destination, Destination::Make(args.outputs[0], params_.out_dtype,
                                                               1, params_.rows, params_.n, true));
    KS_RETURN_IF_ERROR(grouped_gemm::LaunchFillTable(
        params_, args.inputs[grouped_gemm::kSplitSizes], table, args));
    return LaunchProduct(product, clusters_, true, args.stream);
  }

 private:
  int cluster_size() const { return paired_ ? 2 : 1; }

  Result<TmaLoader> PrepareLoader(const LaunchArgs& args) const {
    KS_ASSIGN_OR_RETURN(const void* w, Repacked(args.inputs[grouped_gemm::kW], w_,
                                                args.workspace_at<void>(w_offset_), args.stream));
    KS_ASSIGN_OR_RETURN(const void* x, Repacked(args.inputs[grouped_gemm::kX], x_,
                                                args.workspace_at<void>(x_offset_), args.stream));
    TmaLoader loader;
    KS_ASSIGN_OR_RETURN(loader.left,
                        Source::Make(w, w_, kTileRows, 1, L2Hint::kNormal, Fetch::kTwoLines));
    KS_ASSIGN_OR_RETURN(loader.right, Source::Make(x, x_, kBoxRows, cluster_size(), L2Hint::kNormal,
                                                   Fetch::kTwoLines));
    return loader;
  }

  Params params_;
  bool paired_;
  FactorLayout w_;
  FactorLayout x_;
  int64_t cell_rows_;
  int64_t clusters_;
  BufferLayout workspace_;
  int64_t w_offset_;
  int64_t x_offset_;
};

Result<Plan> PlanGrouped(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  const Params params = grouped_gemm::ParamsOf(problem);
  KS_ASSIGN_OR_RETURN(const int sms, grouped_gemm::UsableSms(params, device));
  if (params.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (std::min({params.groups, params.rows, params.n, params.k}) == 0) {
    return Decline("it needs sizes of 1 or more");
  }
  if (std::max({params.rows, params.n, params.k}) > kMaxExtent) {
    return Decline("it needs T, N and K of at most ", kMaxExtent);
  }
  const bool paired = ChoosePair(params, sms, options.config);
  if (paired && sms < 2) return Decline("a pair of blocks needs num_sms of 2 or more");
  const Launcher launcher(params, paired, sms);
  if (launcher.max_items() > kMaxExtent) return Decline("it needs at most ", kMaxExtent, " tiles");
  return Plan{.config = paired ? kPair : kSingle,
              .workspace_bytes = launcher.workspace_bytes(),
              .estimated_seconds = launcher.EstimatedSeconds(device),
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
