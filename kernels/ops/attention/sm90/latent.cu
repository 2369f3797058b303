// Plans attention.sm90_latent: MakePartition, then AttendToParts, then CombineSplits.
#include <algorithm>
#include <numeric>

#include "kernels/core/registry.h"
#include "kernels/ops/attention/mma_softmax.cuh"
#include "kernels/ops/attention/op.h"
#include "kernels/ops/attention/sm90/latent_kernel.cuh"

namespace kernelserve::attention::latent {
namespace {

constexpr int kLeastBox = 8;  // Of keys. TMA is slow with smaller ones.

int BoxOf(const Params& p) {
  return p.paged() ? static_cast<int>(std::gcd(p.kv_tokens, kStepKeys)) : kStepKeys;
}

Status CheckTaken(const Problem& problem, const Params& p) {
  if (problem.has_input(kV)) return Decline("it is for a latent cache, which has no v");
  if (problem.has_input(kSinks) || problem.has_input(kBias)) {
    return Decline("it takes no sinks or bias");
  }
  KS_RETURN_IF_ERROR(fmha::CheckSizes(problem, p));
  if (p.kv_heads != 1 || p.head_dim > kWidth || p.value_dim > kValues ||
      (p.head_dim | p.value_dim) % 8 != 0) {
    return Decline("it needs one KV head, and D and Dv that are multiples of 8, up to ", kWidth,
                   " and ", kValues);
  }
  if (AdjustsScores(p) || p.window_left < p.max_keys + p.max_queries) {
    return Decline("it needs a positive scale, and no mask, softcap or window_left");
  }
  if (BoxOf(p) < kLeastBox) {
    return Decline("it needs pages of a multiple of ", kLeastBox, " keys");
  }
  return {};
}

// Equally long tiles then begin or end where the parts do, and need fewer partial results. That is
// worth a few idle multiprocessors.
int WorkersFor(int64_t tiles, int most) {
  for (int workers = most; 20 * workers >= 19 * most; --workers) {
    if (tiles % workers == 0 || workers % tiles == 0) return workers;
  }
  return most;
}

Result<Plan> PlanLatent(const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckTaken(problem, p));
  const int64_t rows = CeilDiv(p.total_queries(), p.batch) * p.group;
  const int64_t blocks = CeilDiv(rows, kWarpgroupRows);
  const int team_bits = blocks % 4 == 0 ? 2 : (blocks % 2 == 0 ? 1 : 0);
  const int team = 1 << team_bits;
  const QueryTiling tiling = {team * kWarpgroupRows, p.group};
  const int64_t tiles = tiling.Count(p);
  const int64_t longest = CeilDiv(p.max_keys, kStepKeys);
  if (tiles * (longest + 2 * decode::kMargin) >= fmha::kMaxCount) {
    return Decline("it needs fewer than 2^30 steps of ", kStepKeys, " keys for all rows");
  }
  const int workers = WorkersFor(tiles, std::max(device.processors / team, 1));
  const Args sizes = {.p = p,
                      .schedule = {.tiling = tiling,
                                   .tile_count = static_cast<int>(tiles),
                                   .partial_rows = static_cast<int>(
                                       std::min(p.max_queries * p.group, tiling.tile_rows))},
                      .partition = {workers},
                      .team_bits = team_bits,
                      .cluster = std::min(team, 2),
                      .boxes = kStepKeys / BoxOf(p)};

  // Each end of a part but the last can add a split.
  const int64_t split_tiles = longest > 1 ? std::min<int64_t>(tiles, workers - 1) : 0;
  const int64_t partials = std::min(split_tiles + workers - 1, split_tiles * longest);
  const int64_t partial_rows = partials * sizes.schedule.partial_rows;
  BufferLayout layout;
  const int64_t counters_at = layout.Add(sizeof(decode::Counters));
  const int64_t tiles_at = layout.Add((tiles + split_tiles + 1) * sizeof(Tile));
  const int64_t parts_at = layout.Add(workers * sizeof(decode::Part));
  const int64_t spans_at = layout.Add(tiles * sizeof(decode::Span));
  const int64_t stats_at = layout.Add(partial_rows * sizeof(float2));
  const int64_t values_at = layout.Add(partial_rows * p.value_dim * sizeof(float));

  const auto [attend, combine] = gpu::Dispatch16Bit(p.dtype, [&]<typename T>() {
    return std::pair(&AttendToParts<T>, &decode::CombineSplits<T, true>);
  });
  const gpu::Grid grid = {.blocks = int64_t{workers} * team,
                          .threads = kThreads,
                          .shared_bytes = sizeof(SharedStorage),
                          .cluster = sizes.cluster,
                          .pdl = true};
  constexpr int kCombineBlocksPerProcessor = 16;
  const gpu::Grid combine_grid = {.blocks = kCombineBlocksPerProcessor * int64_t{device.processors},
                                  .threads = decode::kCombineThreads,
                                  .pdl = true};
  // A step takes as long however few rows and channels it has.
  constexpr double kStepSeconds = 4e-6;
  const double steps = static_cast<double>(tiles * (longest + 2 * decode::kMargin)) / workers;
  const auto launch = [=, attend = attend, combine = combine](const LaunchArgs& launch) -> Status {
    Args args = sizes;
    args.p = Bind(p, launch);
    decode::Schedule& s = args.schedule;
    s.counters = launch.workspace_at<decode::Counters>(counters_at);
    s.tiles = launch.workspace_at<Tile>(tiles_at);
    s.split_tiles = s.tiles + tiles;
    s.partial_stats = launch.workspace_at<float2>(stats_at);
    s.partial_values = launch.workspace_at<float>(values_at);
    args.partition.parts = launch.workspace_at<decode::Part>(parts_at);
    args.partition.spans = launch.workspace_at<decode::Span>(spans_at);
    const fmha::TokenAxes axes = {p.head_dim, p.kv_tokens, 1, p.paged() ? p.pages : p.kv_batch,
                                  p.k_strides};
    KS_ASSIGN_OR_RETURN(args.keys, fmha::MakeTokenMap(args.p.k, p.dtype, axes, BoxOf(p)));
    KS_RETURN_IF_ERROR(gpu::Launch(decode::MakePartition,
                                   {.blocks = 1, .threads = decode::kScheduleThreads, .pdl = true},
                                   launch.stream, args.p, s, args.partition));
    KS_RETURN_IF_ERROR(gpu::Launch(attend, grid, launch.stream, args));
    return gpu::Launch(combine, combine_grid, launch.stream, args.p, s);
  };
  return Plan{.workspace_bytes = layout.bytes(),
              .estimated_seconds = kStepSeconds * std::max<double>(steps, decode::kShortestPart),
              .launch = launch};
}

// With few rows and few keys, attention.sm80_latent's shorter start counts for more than its rate.
int PriorityOfLatent(const Problem& problem, const DeviceInfo& /*device*/) {
  constexpr int kFewRows = 16;
  constexpr double kFewKeys = 1 << 17;
  const Params p = ParamsOf(problem);
  const bool small = p.max_queries * p.group <= kFewRows &&
                     static_cast<double>(p.batch) * static_cast<double>(p.max_keys) < kFewKeys;
  return small ? kPortablePriority - 1 : kTunedPriority;
}

const bool kLatentRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90_latent",
    .doc = "Attention to an f16 or bf16 latent cache with wgmma, in equal parts of all the keys.",
    .backend = Backend::kCuda,
    .arch = sm90::kArch,
    .priority = kTunedPriority,
    .plan = PlanLatent,
    .priority_for = PriorityOfLatent,
});

}  // namespace
}  // namespace kernelserve::attention::latent
