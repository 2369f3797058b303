// Plans fused_linear.sm90_few_rows: its tiles, its ring, and the norm that f16 needs before it.
#include <algorithm>
#include <bit>
#include <optional>

#include "kernels/core/registry.h"
#include "kernels/lib/inner_call.h"
#include "kernels/ops/fused_linear/sm90/few_rows_kernel.cuh"

namespace kernelserve::fused_linear::few_rows {
namespace {

constexpr int kSwizzleBytes = 1024;
constexpr int kRingBytes = 112 << 10;  // Two blocks fit a multiprocessor.
constexpr int kMaxSplitBits = 3;
constexpr int64_t kMaxSize = int64_t{1} << 21;  // Of N and K, which keeps indices within 32 bits.

// Tiling::row_bits and split_bits of the configurations that a request can name.
constexpr std::pair<int, int> kNamedTilings[] = {{0, 0}, {1, 0}, {1, 1}, {2, 0},
                                                 {2, 2}, {3, 0}, {3, 3}};

// A tile's rows of weights, and the split of K.
std::string NameOf(int row_bits, int split_bits) {
  return StrCat(kWarpRows << row_bits, split_bits > 0 ? StrCat("_split", 1 << split_bits) : "");
}

int GroupsOf(const Params& p) { return std::bit_ceil(CeilDiv(static_cast<unsigned>(p.rows), 8U)); }

int64_t Slots(const DeviceInfo& device) { return 2 * int64_t{device.processors}; }

int64_t Tiles(const Params& p, int row_bits) {
  return CeilDiv(p.weight_rows(), kWarpRows << row_bits);
}

Tiling MakeTiling(const Params& p, const DeviceInfo& device, int row_bits, int split_bits) {
  const int groups = GroupsOf(p);
  if (PairsWarps(groups)) row_bits = std::max(row_bits, 1);
  Tiling t = {.row_bits = row_bits, .split_bits = split_bits};
  t.steps = static_cast<int>(CeilDiv(p.k / kBlockK, t.splits() * t.k_warps()));
  const int block_bytes = t.k_warps() * sm90::kRowBytes;
  t.norm_at = kWeightBytes + static_cast<int>(p.rows) * block_bytes;
  t.stage_bytes = RoundUp(t.norm_at + (p.has_norm ? block_bytes : 0), kSwizzleBytes);
  // The last stage's groups may reach past their rows.
  const int overhang = (8 * groups - static_cast<int>(p.rows)) * sm90::kRowBytes;
  t.stages = std::clamp((kRingBytes - overhang) / t.stage_bytes, 1, std::min(kMaxStages, t.steps));
  t.barriers_at = std::max(t.stages * t.stage_bytes + overhang, groups * int{sizeof(Partials<1>)});
  const double cycles_per_second = device.f32_flops_per_second / (2 * 128 * device.processors);
  const int64_t running = std::min(Tiles(p, row_bits) * t.splits(), Slots(device));
  t.stage_cycles =
      static_cast<int>(1.0 * running * kWeightBytes * cycles_per_second / device.bytes_per_second);
  return t;
}

// Each block reads all of x, so more rows of x need more rows of weights beside them. Within that,
// small tiles spread the work most evenly. Splitting K costs an exchange, and so comes last.
Tiling ChooseTiling(const Params& p, const DeviceInfo& device, const std::string& config) {
  for (const auto& [row_bits, split_bits] : kNamedTilings) {
    if (config == NameOf(row_bits, split_bits)) return MakeTiling(p, device, row_bits, split_bits);
  }
  const int64_t slots = Slots(device);
  const int64_t ample_steps = p.rows <= 4 ? 8 : (p.rows <= 8 ? 16 : kMaxSize);
  const auto steps = [&](int bits) { return p.k / kBlockK << bits >> kWarpBits; };
  int row_bits = p.rows <= 8 ? 0 : 1;
  while (row_bits < (p.rows <= 32 ? 2 : kWarpBits) && steps(row_bits) < ample_steps &&
         4 * Tiles(p, row_bits + 1) >= 3 * slots) {
    ++row_bits;
  }
  const int64_t tiles = Tiles(p, row_bits);
  int split_bits = 0;
  while (split_bits < kMaxSplitBits && steps(row_bits) >> split_bits >= 8 &&
         tiles << split_bits <= (p.rows > 8 && split_bits == 0 ? slots / 2 : slots / 5)) {
    ++split_bits;
  }
  // Where blocks are few, twice the tile with twice the split reads half as much of x.
  if (p.rows > 16 && split_bits == 1 && tiles << split_bits <= slots / 2)
    return MakeTiling(p, device, row_bits + 1, 2);
  return MakeTiling(p, device, row_bits, split_bits);
}

using KernelFn = void (*)(Args);

KernelFn KernelFor(const Params& p) {
  return gpu::Dispatch16Bit(p.dtype, [&]<typename T>() -> KernelFn {
    if (p.rows <= 8) return FewRowsKernel<T, 1>;
    if (p.rows <= 16) return FewRowsKernel<T, 2>;
    return p.rows <= 32 ? FewRowsKernel<T, 4> : FewRowsKernel<T, 8>;
  });
}

Status Launch(const Params& p, const Tiling& tiling, const LaunchArgs& launch, const void* x) {
  Args args = {.p = p,
               .tiling = tiling,
               .bias = launch.inputs[kBias],
               .norm_weight = launch.inputs[kNormWeight],
               .residual = launch.inputs[kResidual],
               .out = launch.outputs[0],
               .inverse_k = 1 / static_cast<float>(p.k),
               .constant_weights =
                   launch.is_constant(kWeight) && (!p.has_norm || launch.is_constant(kNormWeight))};
  const sm90::MapAxis within_block = {kBlockK, 1, kBlockK};
  const sm90::MapAxis k_blocks = {p.k / kBlockK, kBlockK, tiling.k_warps()};
  const int halves = p.gated() ? 2 : 1;
  const sm90::MapAxis columns = {p.n, p.k, kWarpRows * tiling.row_warps() / halves};
  const sm90::MapAxis rows = {p.rows, p.k, static_cast<int>(p.rows)};
  KS_ASSIGN_OR_RETURN(
      args.weight,
      sm90::MakeTensorMap(launch.inputs[kWeight], p.dtype,
                          {within_block, columns, {halves, p.n * p.k, halves}, k_blocks},
                          sm90::Swizzle::k128,
                          tiling.k_warps() == 1 ? sm90::Fetch::kTwoLines : sm90::Fetch::kOneLine));
  KS_ASSIGN_OR_RETURN(args.x, sm90::MakeTensorMap(x, p.dtype, {within_block, rows, k_blocks}));
  const gpu::Grid grid = {.blocks = Tiles(p, tiling.row_bits) * tiling.splits(),
                          .threads = kThreads,
                          .shared_bytes = tiling.barriers_at + int{sizeof(Barriers)},
                          .cluster = tiling.splits(),
                          .pdl = true};
  return gpu::Launch(KernelFor(p), grid, launch.stream, args);
}

Result<Plan> PlanFewRows(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  Params p = ParamsOf(problem);
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (p.out_dtype != p.dtype && (p.out_dtype != DType::kF32 || p.gated()))
    return Decline("it needs an output in the input's dtype, or without a gate in f32");
  if (p.rows > kMaxRows) return Decline("it needs at most ", kMaxRows, " rows");
  if (p.k == 0 || p.k % kBlockK != 0) return Decline("it needs K to be a multiple of ", kBlockK);
  if (p.n > kMaxSize || p.k > kMaxSize) return Decline("it needs N and K up to 2^21");
  const TensorSpec x = {p.dtype, {p.rows, p.k}};
  const int64_t norm_workspace_at = RoundUp(x.bytes(), kAlignment);
  std::optional<InnerCall> norm;
  if (p.has_norm && p.dtype == DType::kF16) {
    KS_ASSIGN_OR_RETURN(norm, InnerCall::Make("rms_norm", {{"x", x}, {"weight", {p.dtype, {p.k}}}},
                                              {{"eps", problem.GetFloat("eps")}}, device,
                                              options.workspace_limit - norm_workspace_at));
    p.has_norm = false;
  }
  const Tiling tiling = ChooseTiling(p, device, options.config);
  return Plan{.config = NameOf(tiling.row_bits, tiling.split_bits),
              .workspace_bytes = norm ? norm_workspace_at + norm->workspace_bytes() : 0,
              .estimated_seconds = EstimateSeconds(problem.cost, device, 1),
              .launch = [=](const LaunchArgs& args) {
                if (!norm) return Launch(p, tiling, args, args.inputs[kX]);
                KS_RETURN_IF_ERROR(norm->Launch(args, {args.inputs[kX], args.inputs[kNormWeight]},
                                                args.workspace, norm_workspace_at));
                return Launch(p, tiling, args, args.workspace);
              }};
}

std::vector<std::string> ConfigNames() {
  std::vector<std::string> names;
  for (const auto& [row_bits, split_bits] : kNamedTilings)
    names.push_back(NameOf(row_bits, split_bits));
  return names;
}

const bool kRegistered = RegisterKernel({
    .op = "fused_linear",
    .name = "fused_linear.sm90_few_rows",
    .doc = "One launch that streams f16 or bf16 weights past up to 64 rows.",
    .backend = Backend::kCuda,
    .arch = sm90::kArch,
    .priority = kTunedPriority + 2,
    .configs = ConfigNames(),
    .plan = PlanFewRows,
});

}  // namespace
}  // namespace kernelserve::fused_linear::few_rows
