// mm_mxfp8 on Blackwell's block-scaled tensor cores, through cuBLASLt.
#include <algorithm>
#include <limits>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/core/registry.h"
#include "kernels/lib/cublaslt/matmul.h"
#include "kernels/ops/mxfp8/op.h"

namespace kernelserve::mxfp8::blackwell {
namespace {

// `to` is blocked. Its padding gets a finite scale, since the library multiplies zeros by it.
__global__ void BlockScalesKernel(const Layout from, const Layout to, const uint8_t* given,
                                  uint8_t* blocked) {
  for (int64_t i = gpu::GlobalThread(); i < to.scale_bytes(); i += gpu::GridThreads()) {
    const int64_t row = i / to.scale_columns();
    const int64_t column = i % to.scale_columns();
    const bool is_padding = row >= to.rows || column >= to.k / kBlock;
    blocked[to.RowOffset(0, row) + to.ColumnOffset(column)] =
        is_padding ? 0 : given[from.RowOffset(0, row) + from.ColumnOffset(column)];
  }
}

// One operand's scales, as the library reads them.
class BlockedScales {
 public:
  BlockedScales(const Layout& given, int input, BufferLayout& workspace)
      : given_(given),
        blocked_{given.matrices, given.rows, given.k, true},
        input_(input),
        copies_(!given.blocked || given.k % (4 * kBlock) != 0),
        copy_at_(workspace.Add(copies_ ? blocked_.scale_bytes() : 0)) {}

  Result<const void*> Prepare(const LaunchArgs& args) const {
    const auto* scales = static_cast<const uint8_t*>(args.inputs[input_]);
    if (copies_) {
      auto* const copy = args.workspace_at<uint8_t>(copy_at_);
      KS_RETURN_IF_ERROR(gpu::Launch(BlockScalesKernel, gpu::StridingGrid(blocked_.scale_bytes()),
                                     args.stream, given_, blocked_, scales, copy));
      scales = copy;
    }
    return static_cast<const void*>(scales);
  }

 private:
  Layout given_;
  Layout blocked_;
  int input_;
  bool copies_;
  int64_t copy_at_;
};

Result<Plan> PlanBlockScaled(const Problem& problem, const DeviceInfo& device,
                             const PlanOptions& options) {
  const GemmParams params = GemmParamsOf(problem);
  const grouped::Params& shape = params.shape;
  if (!params.x_is_quantized) return Decline("it needs both operands in MXFP8");
  if (shape.k == 0 || shape.n % 8 != 0 ||
      std::max({shape.rows, shape.n, shape.k}) > std::numeric_limits<int>::max()) {
    return Decline("it needs sizes from 1 to 2^31-1, and an N that is a multiple of 8");
  }
  BufferLayout layout;
  const BlockedScales a_scales(params.x, kXScale, layout);
  const BlockedScales b_scales(params.w, kWScale, layout);
  const LtProblem product = {
      .m = shape.rows,
      .n = shape.n,
      .k = shape.k,
      .dtype = DType::kE4M3,
      .out_dtype = shape.out_dtype,
      .trans_b = true,
      .workspace_limit = LtWorkspaceWithin(options.workspace_limit - layout.bytes())};
  KS_ASSIGN_OR_RETURN(const LtPlan lt, PlanLt(product, device));
  const int64_t lt_at = layout.Add(lt.workspace_bytes);
  return Plan{.workspace_bytes = layout.bytes(),
              .estimated_seconds = EstimateSeconds(problem.cost, device, 2),
              .launch = [=](const LaunchArgs& args) -> Status {
                LtOperands operands = {.a = args.inputs[kX],
                                       .b = args.inputs[kW],
                                       .out = args.outputs[0],
                                       .workspace = args.workspace_at<void>(lt_at)};
                KS_ASSIGN_OR_RETURN(operands.a_scales, a_scales.Prepare(args));
                KS_ASSIGN_OR_RETURN(operands.b_scales, b_scales.Prepare(args));
                return lt.launch(operands, args.stream);
              }};
}

// A kernel that named no architecture would fail its check at start-up on every older card.
bool RegisterFor(int arch) {
  return RegisterKernel({
      .op = "mm_mxfp8",
      .name = StrCat("mm_mxfp8.cublaslt_sm", arch),
      .doc = "NVIDIA's cuBLASLt, if installed, on the block-scaled tensor cores.",
      .backend = Backend::kCuda,
      .arch = StrCat("sm_", arch),
      .priority = kTunedPriority,
      .plan = PlanBlockScaled,
  });
}

const bool kRegistered = RegisterFor(100) && RegisterFor(103) && RegisterFor(120);

}  // namespace
}  // namespace kernelserve::mxfp8::blackwell
