// moe.sm90_fp8: both GEMMs run on the FP8 tensor cores. The tokens are quantised as they are
// sorted, and the activations as the first GEMM stores them, so neither takes a pass of its own.
#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "kernels/core/registry.h"
#include "kernels/lib/quantized/schema.h"
#include "kernels/lib/quantized/sm90/fp8_gemm.cuh"
#include "kernels/ops/moe/layer.h"
#include "kernels/ops/moe/sm90/quantizing_store.cuh"

namespace kernelserve::sm90::gemm::fp8::experts {
namespace {

using enum moe::Input;

// An expert's gate and its up projection count as two matrices.
struct GatedScheduler : InUnits<GroupedScheduler> {
  __device__ __forceinline__ WorkTile At(int index) const {
    WorkTile tile = InUnits::At(index);
    tile.a_matrix *= 2;
    return tile;
  }
};

// Each token goes to the rows of its pairs, and for a shared expert also to its own row of `whole`.
__global__ void QuantizeTokensKernel(const Unquantized x, int choices, const int64_t* rows,
                                     Activations sorted, Activations whole) {
  x.Quantize([&](int token, int block, const BlockPart& part) {
    if (whole.values != nullptr) part.Store(whole, token, block);
#pragma unroll 4
    for (int choice = 0; choice < choices; ++choice) {
      const int64_t row = rows[token * choices + choice];
      if (row != moe::kNoRow) part.Store(sorted, row, block);
    }
  });
}

// The two GEMMs of the routed experts, or of the shared one.
class Experts {
 public:
  static Result<Experts> Plan(const Problem& problem, bool shared, int sms,
                              BufferLayout& workspace) {
    const moe::Params params = moe::ParamsOf(problem);
    const auto matrices = std::span(moe::kMatrices).subspan(shared ? 2 : 0, 2);
    for (const auto& [weights, scales] : matrices) {
      if (!quantized::HasFp8(problem, scales)) return Decline("it needs all weights in FP8");
    }
    const int64_t inner = moe::DepthOf(problem, matrices[1].first);
    grouped::Params shape = {.groups = shared ? 1 : params.experts,
                             .rows = shared ? params.tokens : params.pairs(),
                             .n = 2 * inner,
                             .k = params.hidden,
                             .dtype = params.dtype,
                             .out_dtype = params.dtype,
                             .index_dtype = DType::kI64};
    KS_RETURN_IF_ERROR(CheckSizes(shape));
    shape.n = inner;
    GroupedGrid gate_up = ScaledGrid(shape, sms);
    gate_up.width = std::min(gate_up.width, kTileRows);
    std::swap(shape.n, shape.k);
    KS_RETURN_IF_ERROR(CheckSizes(shape));
    const GroupedGrid down = ScaledGrid(shape, sms);
    KS_RETURN_IF_ERROR(gate_up.Check());
    KS_RETURN_IF_ERROR(down.Check());
    return Experts(matrices, gate_up, down, workspace);
  }

  Activations Tokens(const LaunchArgs& args) const { return tokens_.Bind(args); }
  double Seconds() const { return gate_up_.EstimatedSeconds() + down_.EstimatedSeconds(); }

  Status FillTables(const int64_t* sizes, const LaunchArgs& args) const {
    for (const int which : {0, 1}) {
      const GroupedCall call = Call(which, args);
      KS_RETURN_IF_ERROR(grouped::LaunchFillTable(call.grid.params, sizes, call.table, args));
    }
    return {};
  }

  Status Launch(void* out, const LaunchArgs& args) const {
    const GroupedCall call = Call(0, args);
    const grouped::Params& shape = gate_up_.params;
    // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): it is filled in below.
    Fp8Gemm<Gated, GatedScheduler, QuantizingStore> kernel = {};
    KS_RETURN_IF_ERROR(call.Describe(kernel));
    // One box holds a tile's rows of both matrices.
    KS_ASSIGN_OR_RETURN(const CUtensorMap map,
                        MakeTensorMap(call.w.values, DType::kBF16,
                                      {{shape.k / 2, 1, kBlockK},
                                       {shape.n, shape.k / 2, kTileRows},
                                       {2 * shape.groups, shape.n * shape.k / 2, 2}},
                                      Swizzle::k128, Fetch::kTwoLines));
    kernel.loader.a = {map, gate_up_.ReadsWeightsOnce() ? L2Hint::kEvictFirst : L2Hint::kNormal,
                       2 * kTileRows, Major::kK, 1};
    kernel.layout = StageLayout::For(2 * kTileRows, gate_up_.width);
    kernel.scheduler = {{call.Scheduler()}};
    kernel.destination = activations_.Bind(args);
    KS_RETURN_IF_ERROR(LaunchGemm(kernel, gate_up_.clusters(), true, args.stream));
    return Call(1, args).Launch(out, args.stream);
  }

 private:
  using Matrices = std::span<const std::pair<moe::Input, moe::Input>>;

  Experts(Matrices matrices, const GroupedGrid& gate_up, const GroupedGrid& down,
          BufferLayout& workspace)
      : matrices_(matrices),
        gate_up_(gate_up),
        down_(down),
        tokens_(gate_up.params.rows, gate_up.params.k, workspace),
        activations_(down.params.rows, down.params.k, workspace) {
    for (int64_t& at : tables_at_)
      at = workspace.Add(grouped::GroupTable::Bytes(down.params.groups));
  }

  // The first GEMM, or the second.
  GroupedCall Call(int which, const LaunchArgs& args) const {
    const GroupedGrid& grid = which == 0 ? gate_up_ : down_;
    const auto [weights, scales] = matrices_[which];
    return {grid,
            grid.TableAt(args.workspace_at<void>(tables_at_[which])),
            (which == 0 ? tokens_ : activations_).Bind(args),
            {quantized::Format::kFp8, grid.params.n, grid.params.k,
             static_cast<const uint8_t*>(args.inputs[weights]), args.inputs[scales]}};
  }

  Matrices matrices_;
  GroupedGrid gate_up_;
  GroupedGrid down_;
  ActivationBuffers tokens_;
  ActivationBuffers activations_;
  std::array<int64_t, 2> tables_at_;
};

Result<Plan> PlanMoe(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  if (!quantized::RoundsActivations(problem)) return Decline("it takes no precision but fp8");
  if (problem.has_input(kGateUpBias)) return Decline("it takes no 'gate_up_bias'");
  if (moe::ActivationOf(problem).clamped) return Decline("it has no clamped_swiglu");
  const moe::Params params = moe::ParamsOf(problem);
  moe::Params without_inner = params;  // Its activations are kept here, in FP8.
  without_inner.inner = 0;
  const moe::Workspace buffers(without_inner);
  BufferLayout workspace;
  workspace.Add(buffers.bytes());
  KS_ASSIGN_OR_RETURN(const Experts routed,
                      Experts::Plan(problem, false, device.processors, workspace));
  std::optional<Experts> shared;
  if (problem.has_input(kSharedDown)) {
    KS_ASSIGN_OR_RETURN(shared, Experts::Plan(problem, true, device.processors, workspace));
  }
  const int64_t shared_at = workspace.Add(shared ? problem.output(0).bytes() : 0);
  const auto launch = [=](const LaunchArgs& args) -> Status {
    moe::Buffers b = buffers.Bind(args);
    KS_RETURN_IF_ERROR(moe::SortOnGpu(params, b, args));
    KS_RETURN_IF_ERROR(routed.FillTables(b.sizes, args));
    if (shared) KS_RETURN_IF_ERROR(shared->FillTables(nullptr, args));
    const auto x = Unquantized::Of(b.x, params.dtype, params.tokens, params.hidden);
    KS_RETURN_IF_ERROR(gpu::Launch(QuantizeTokensKernel, x.grid(), args.stream, x, params.choices,
                                   b.rows, routed.Tokens(args),
                                   shared ? shared->Tokens(args) : Activations{}));
    KS_RETURN_IF_ERROR(routed.Launch(b.hidden, args));
    if (shared) {
      b.shared = args.workspace_at<void>(shared_at);
      KS_RETURN_IF_ERROR(shared->Launch(args.workspace_at<void>(shared_at), args));
    }
    b.down_bias = args.inputs[kDownBias];
    return moe::CombineOnGpu(params, b, args);
  };
  return Plan{.workspace_bytes = workspace.bytes(),
              .estimated_seconds = routed.Seconds() + (shared ? shared->Seconds() : 0) +
                                   moe::GpuStepSeconds(params, device) +
                                   EstimateSeconds({.bytes = 2.0 * workspace.bytes()}, device, 1),
              .launch = launch};
}

const bool kRegistered = RegisterKernel(
    {"moe",
     "moe.sm90_fp8",
     "Two GEMMs on the FP8 tensor cores, with the quantisers and the activation fused.",
     Backend::kCuda,
     kArch,
     kTunedPriority,
     {},
     PlanMoe});

}  // namespace
}  // namespace kernelserve::sm90::gemm::fp8::experts
