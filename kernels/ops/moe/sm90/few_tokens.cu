// Plans moe.sm90_few_tokens: a launch for each projection, and one that adds up each token's
// results. Each starts as soon as the one before it leaves room.
#include <algorithm>
#include <span>

#include "kernels/core/registry.h"
#include "kernels/lib/quantized/schema.h"
#include "kernels/ops/moe/sm90/few_tokens_kernel.cuh"

namespace kernelserve::moe::few_tokens {
namespace {

constexpr int kMaxChoices = 32;
constexpr int kCombineThreads = 64;
constexpr int kCombineColumns = 4;

// A block takes some columns of one token. Like the second projection, it may read the ids and the
// weights before its wait.
template <typename T>
__global__ void __launch_bounds__(kCombineThreads)
    AddChoicesKernel(const Params p, const void* ids, const void* weights, const float4* results,
                     uint2* out, ErrorWord* error) {
  constexpr int kAtOnce = 8;
  sm90::PdlLaunchDependents();
  const auto width = static_cast<int>(p.hidden / kCombineColumns);
  const int token = static_cast<int>(blockIdx.x) / CeilDiv(width, kCombineThreads);
  const int column = blockIdx.x % CeilDiv(width, kCombineThreads) * kCombineThreads + threadIdx.x;
  const int first_pair = token * static_cast<int>(p.choices);
  const int lane = sm90::LaneIndex();
  const bool chooses = lane < p.choices;
  const int64_t id = chooses ? LoadIndex(ids, p.id_dtype, first_pair + lane) : kNoExpert;
  const float weight = chooses ? gpu::LoadFloat(weights, p.weight_dtype, first_pair + lane) : 0;
  const uint32_t held = __ballot_sync(~0U, Holds(p, id));
  sm90::PdlWait();
  if (column == lane && !Holds(p, id) && id != kNoExpert) {
    gpu::ReportError(error, kBadId, first_pair + lane, id);
  }
  float4 sum = {};
  for (int first = 0; first < p.choices; first += kAtOnce) {
    float4 loaded[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if ((held >> (first + i) & 1) == 0 || column >= width) continue;
      loaded[i] = results[(first_pair + first + i) * width + column];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float factor = __shfl_sync(~0U, Holds(p, id) ? weight : 0, first + i);
      sum = {sum.x + factor * loaded[i].x, sum.y + factor * loaded[i].y,
             sum.z + factor * loaded[i].z, sum.w + factor * loaded[i].w};
    }
  }
  if (column >= width) return;
  out[token * width + column] = {gpu::Pack2<T>(sum.x, sum.y), gpu::Pack2<T>(sum.z, sum.w)};
}

Status CheckTaken(const Problem& problem, const Params& p) {
  constexpr int64_t kMaxDepth = 1 << 15;
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (problem.has_input(kSharedDown)) return Decline("it takes no shared expert");
  if (p.pairs() == 0 || p.pairs() > kMaxPairs || p.choices > kMaxChoices ||
      p.experts > kMaxExperts) {
    return Decline("it needs 1 to ", kMaxPairs, " ids, up to ", kMaxChoices,
                   " for each token, and up to ", kMaxExperts, " experts");
  }
  for (const auto& [weights, scale] : std::span(kMatrices).first(2)) {
    if (IsMxfp8(problem, weights, scale) || quantized::HasFp8(problem, scale)) {
      return Decline("it takes no FP8 weights");
    }
    const bool scaled = problem.has_input(scale);
    if (scaled && p.dtype != DType::kBF16) return Decline("it needs bf16 input for MXFP4 weights");
    const int unit = scaled ? Mxfp4::kUnitValues : Floating<gpu::Half>::kUnitValues;
    const int64_t depth = DepthOf(problem, weights);
    if (depth == 0 || depth > kMaxDepth || depth % unit != 0) {
      return Decline("it needs H and I up to ", kMaxDepth,
                     " that are multiples of 16, or of 64 as the K of MXFP4 weights");
    }
  }
  return {};
}

// A row's chunks are near-equal, and end with whole lines of the cache.
Layout MakeLayout(int k, bool scaled, int slots) {
  constexpr int kMaxChunkBytes = kWarpUnits * kWarps * kUnitBytes;
  constexpr int kMostBytes = 225 << 10;  // The small kernels that follow still fit.
  const int row_bytes = scaled ? k / 2 : 2 * k;
  const int chunk_bytes = CeilDiv(row_bytes, CeilDiv(row_bytes, kMaxChunkBytes));
  Layout layout = {.row_bytes = row_bytes,
                   .scale_bytes = scaled ? k / quantized::kMxfp4Block : 0,
                   .chunk_bytes = std::min(RoundUp(chunk_bytes, sm90::kRowBytes), row_bytes),
                   .slots = slots,
                   // The lanes that load together then hit different banks.
                   .x_pitch = RoundUp(2 * k, sm90::kRowBytes) + (scaled ? 64 : 16)};
  layout.stages = std::min((kMostBytes - layout.ring_at) / layout.stage_bytes, kMaxStages);
  return layout;
}

// One of the two projections.
struct Projecting {
  void (*kernel)(Args);
  gpu::Grid grid;
  Args args;

  Status Launch(const LaunchArgs& launch, const void* x, void* out) const {
    const auto [weights, scale] = kMatrices[args.gated ? 0 : 1];
    Args bound = args;
    const Layout& layout = args.layout;
    const int last_at = (layout.chunks - 1) * layout.chunk_bytes;
    for (const int last : {0, 1}) {
      const int bytes = last != 0 ? layout.row_bytes - last_at : layout.chunk_bytes;
      KS_ASSIGN_OR_RETURN(
          bound.values[last],
          sm90::MakeTensorMap(
              static_cast<const std::byte*>(launch.inputs[weights]) + last * last_at, DType::kI64,
              {{bytes / 8, 1, layout.pitch / 8},
               {std::max(layout.chunks - 1, 1), layout.chunk_bytes / 8, 1},
               {args.params.experts * args.rows, layout.row_bytes / 8, kHalfRows}},
              sm90::Swizzle::kNone));
    }
    bound.scales = static_cast<const uint8_t*>(launch.inputs[scale]);
    bound.bias = launch.inputs[args.gated ? kGateUpBias : kDownBias];
    bound.ids = launch.inputs[kIds];
    bound.x = x;
    bound.out = out;
    return gpu::Launch(kernel, grid, launch.stream, bound);
  }
};

// Long rows of x leave room for fewer slots.
Projecting PlanProjecting(const Problem& problem, const Params& p, bool gated,
                          const DeviceInfo& device) {
  constexpr int kLeastStages = 3;
  const bool scaled = problem.has_input(gated ? kGateUpScale : kDownScale);
  const auto k = static_cast<int>(gated ? p.hidden : p.inner);
  Layout layout = MakeLayout(k, scaled, static_cast<int>(std::min<int64_t>(p.tokens, kMaxSlots)));
  while (layout.stages < kLeastStages) layout = MakeLayout(k, scaled, layout.slots - 1);
  const int bytes = std::max<int>(layout.ring_at + layout.stages * layout.stage_bytes,
                                  sizeof(Header) + sizeof(Ranking));
  const auto floating = gpu::Dispatch16Bit(
      p.dtype, [&]<typename T>() -> void (*)(Args) { return ProjectKernel<Floating<T>>; });
  return {scaled ? ProjectKernel<Mxfp4> : floating,
          {.blocks = std::max<int64_t>(device.processors, CeilDiv(p.pairs(), kMaxOwnGroups - 1)),
           .threads = kThreads,
           .shared_bytes = bytes,
           .pdl = true},
          {.params = p,
           .activation = ActivationOf(problem),
           .layout = layout,
           .gated = gated,
           .rows = static_cast<int>(gated ? 2 * p.inner : p.hidden),
           .k = k}};
}

Result<Plan> PlanFewTokens(const Problem& problem, const DeviceInfo& device,
                           const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckTaken(problem, p));
  const Projecting gate_up = PlanProjecting(problem, p, true, device);
  const Projecting down = PlanProjecting(problem, p, false, device);
  BufferLayout workspace;
  workspace.Add(p.pairs() * p.inner * SizeOf(p.dtype));
  const int64_t results_at = workspace.Add(p.pairs() * p.hidden * sizeof(float));
  const auto add = gpu::Dispatch16Bit(p.dtype, [&]<typename T>() { return &AddChoicesKernel<T>; });
  const gpu::Grid add_grid = {
      .blocks = p.tokens * CeilDiv(p.hidden, kCombineColumns * kCombineThreads),
      .threads = kCombineThreads,
      .pdl = true};
  // Beside each chosen expert's first group, every full one may read two bytes for a multiply-add.
  const int slots = std::min(gate_up.args.layout.slots, down.args.layout.slots);
  const Cost cost = {.bytes = problem.cost.bytes + problem.cost.flops / slots};
  return Plan{.workspace_bytes = workspace.bytes(),
              .estimated_seconds = EstimateSeconds(cost, device, 1),
              .launch = [=](const LaunchArgs& args) -> Status {
                auto* const results = args.workspace_at<float4>(results_at);
                KS_RETURN_IF_ERROR(gate_up.Launch(args, args.inputs[kX], args.workspace));
                KS_RETURN_IF_ERROR(down.Launch(args, args.workspace, results));
                return gpu::Launch(add, add_grid, args.stream, p, args.inputs[kIds],
                                   args.inputs[kWeights], results,
                                   static_cast<uint2*>(args.outputs[0]), args.error);
              }};
}

// By the tokens that an expert has on average. The kernels that sort catch up soonest on a layer
// that moe.sm90 takes, and last on MXFP4 weights.
int PriorityOfFewTokens(const Problem& problem, const DeviceInfo& /*device*/) {
  const Params p = ParamsOf(problem);
  const int most = problem.has_input(kGateUpScale) ? 12 : (DeclineOptions(problem).ok() ? 4 : 8);
  return p.pairs() <= most * p.experts ? kTunedPriority + 1 : kPortablePriority - 1;
}

const bool kFewTokensRegistered = RegisterKernel({
    .op = "moe",
    .name = "moe.sm90_few_tokens",
    .doc = "Streams each chosen expert's 16-bit or MXFP4 weights once for up to 16 tokens.",
    .backend = Backend::kCuda,
    .arch = sm90::kArch,
    .priority = kTunedPriority + 1,
    .plan = PlanFewTokens,
    .priority_for = PriorityOfFewTokens,
});

}  // namespace
}  // namespace kernelserve::moe::few_tokens
