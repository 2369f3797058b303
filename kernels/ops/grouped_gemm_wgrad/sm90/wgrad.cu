// grouped_gemm_wgrad.sm90: the Hopper GEMM, with a depth that differs from expert to expert.
#include "kernels/core/registry.h"
#include "kernels/lib/grouped/fill_table.h"
#include "kernels/lib/sm90/gemm/epilogue.cuh"
#include "kernels/ops/grouped_gemm_wgrad/op.h"
#include "kernels/ops/grouped_gemm_wgrad/sm90/wgrad_parts.cuh"

namespace kernelserve::sm90::matmul {
namespace {

using WgradGemm = Gemm<WgradScheduler, WindowLoader, WgradDispatcher, NoEpilogue, EpilogueStore<>>;

class WgradLauncher {
 public:
  WgradLauncher(const grouped::Params& params, int sms)
      : params_(params),
        d_out_{Major::kMN, params.n, params.rows},
        x_{Major::kMN, params.k, params.rows},
        cluster_size_(sms > 1 && params.n > kTileRows ? 2 : 1),
        clusters_(std::min<int64_t>(items(), sms / cluster_size_)) {
    workspace_.Add(grouped::GroupTable::Bytes(params.groups));
    d_out_offset_ = workspace_.Add(d_out_.repacked_bytes());
    x_offset_ = workspace_.Add(x_.repacked_bytes());
  }

  int64_t workspace_bytes() const { return workspace_.bytes(); }
  int64_t items() const { return params_.groups * grid_rows() * grid_columns(); }

  // At worst one expert has every row, and the others only write zeros.
  double EstimatedSeconds() const {
    constexpr double kStepSeconds = 1e-6;  // For 64 rows, or 64 columns of the output.
    const double rounds = CeilDiv(grid_rows() * grid_columns(), clusters_);
    return kStepSeconds * (rounds * CeilDiv(params_.rows, kBlockK) +
                           CeilDiv(items(), clusters_) * (1.0 + kSubtiles));
  }

  Status operator()(const LaunchArgs& args) const {
    constexpr uint32_t kBand = 8;
    const grouped::GroupTable table = {args.workspace_at<grouped::GroupStart>(0), params_.groups,
                                       kBlockK};
    WgradGemm kernel = {
        .layout = StageLayout::For(kTileRows, kMaxWidth),
        .cluster_size = cluster_size_,
        .dispatcher = {params_.dtype == DType::kF16},
        .scheduler = {{.table = table,
                       .n = static_cast<int>(params_.n),
                       .grid_rows = static_cast<uint32_t>(grid_rows()),
                       .band = kBand,
                       .clusters = static_cast<int>(clusters_),
                       .paired = cluster_size_ == 2},
                      static_cast<int>(params_.k),
                      static_cast<uint32_t>(grid_columns())},
    };  // NOLINT(bugprone-invalid-enum-default-initialization): the rest is set below.
    kernel.loader.sharers = cluster_size_;
    KS_ASSIGN_OR_RETURN(kernel.loader.a, Map(wgrad::kDOut, d_out_, d_out_offset_, args));
    KS_ASSIGN_OR_RETURN(kernel.loader.b, Map(wgrad::kX, x_, x_offset_, args));
    KS_ASSIGN_OR_RETURN(kernel.destination,
                        Destination::Make(args.outputs[0], params_.out_dtype, params_.groups,
                                          params_.n, params_.k, false));
    KS_RETURN_IF_ERROR(
        grouped::LaunchFillTable(params_, args.inputs[wgrad::kSplitSizes], table, args));
    return LaunchGemm(kernel, clusters_, true, args.stream);
  }

 private:
  int64_t grid_rows() const { return CeilDiv(params_.n, kTileRows * cluster_size_); }
  int64_t grid_columns() const { return CeilDiv(params_.k, kMaxWidth); }

  static Result<CUtensorMap> Map(int input, const OperandLayout& layout, int64_t offset,
                                 const LaunchArgs& args) {
    KS_ASSIGN_OR_RETURN(const void* data, Repacked(args.inputs[input], layout,
                                                   args.workspace_at<void>(offset), args.stream));
    return WindowLoader::Map(data, layout);
  }

  grouped::Params params_;
  OperandLayout d_out_;
  OperandLayout x_;
  int cluster_size_;
  int64_t clusters_;
  BufferLayout workspace_;
  int64_t d_out_offset_;
  int64_t x_offset_;
};

Result<Plan> PlanWgrad(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& /*options*/) {
  const grouped::Params params = wgrad::ParamsOf(problem);
  if (params.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (std::min({params.groups, params.rows, params.n, params.k}) == 0) {
    return Decline("it needs sizes of 1 or more");
  }
  const WgradLauncher launcher(params, device.processors);
  if (std::max({params.rows, params.n, params.k, launcher.items()}) > kMaxExtent) {
    return Decline("it needs T, N, K and a number of tiles of at most ", kMaxExtent);
  }
  return Plan{.workspace_bytes = launcher.workspace_bytes(),
              .estimated_seconds = launcher.EstimatedSeconds() +
                                   4.0 * launcher.workspace_bytes() / device.bytes_per_second,
              .launch = launcher};
}

const bool kWgradRegistered = RegisterKernel({
    .op = "grouped_gemm_wgrad",
    .name = "grouped_gemm_wgrad.sm90",
    .doc = "One persistent TMA and wgmma kernel for all experts, for f16 and bf16.",
    .backend = Backend::kCuda,
    .arch = kArch,
    .priority = kTunedPriority,
    .plan = PlanWgrad,
});

}  // namespace
}  // namespace kernelserve::sm90::matmul
