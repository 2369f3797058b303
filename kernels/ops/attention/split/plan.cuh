// Plans the three launches of a kernel that splits the keys: MakeSchedule, the kernel's own, and
// CombineSplits.
#pragma once

#include <algorithm>

#include "kernels/ops/attention/split/combine.cuh"

namespace kernelserve::attention::decode {

// A large call is cut into this many splits for each block that can run at once.
inline constexpr int kWaves = 4;
// Positions and counts are 32-bit in these kernels.
inline constexpr int64_t kMaxCount = int64_t{1} << 30;

// The strides are those of k in rows, each one head of one token.
using AttendFn = void (*)(Params, Schedule, Strides);
using CombineFn = void (*)(Params, Schedule);

// Of a typical sequence.
inline int64_t RowsPerSequence(const Params& p) {
  return CeilDiv(p.total_queries(), std::max<int64_t>(p.batch, 1)) * p.group;
}

// The head size must be positive.
inline Status CheckCounts(const Problem& problem, const Params& p, int tile_rows) {
  if (p.q_heads == 0) return Decline("it needs at least one head");
  const int64_t key_rows = problem.input(kK).elements() / p.head_dim;
  if (std::max({key_rows, p.max_keys, p.total_queries() * p.q_heads}) >= kMaxCount ||
      QueryTiling{tile_rows, p.group}.Count(p) >= kMaxCount / p.kv_heads) {
    return Decline("it needs fewer than 2^30 rows of queries and of keys");
  }
  return {};
}

inline Strides RowStrides(const Params& p) {
  const Strides& k = p.k_strides;
  return {k.outer / p.head_dim, k.token / p.head_dim, k.head / p.head_dim};
}

// The sizes of a Schedule and the places of its arrays, for the most that it can come to hold.
class ScheduleLayout {
 public:
  ScheduleLayout(const Params& p, int tile_rows, int64_t blocks) {
    const QueryTiling tiling = {tile_rows, p.group};
    const int64_t tiles = tiling.Count(p);
    const int64_t target = std::max<int64_t>(kWaves * blocks / p.kv_heads, 1);
    sizes_ = {.tiling = tiling,
              .tile_count = static_cast<int>(tiles),
              .wave_splits = static_cast<int>(std::max<int64_t>(blocks / p.kv_heads, 1)),
              .target_splits = static_cast<int>(target),
              .partial_rows = static_cast<int>(Clamp(p.max_queries * p.group, 1, tile_rows))};
    // A tile with several splits is longer than one split, so there are fewer such tiles than
    // `target`, and rounding up adds less than a split to each.
    const int64_t most_splits = CeilDiv(p.max_keys, kShortestSplit * kStepKeys);
    split_tiles_ = most_splits > 1 ? std::min(tiles, target - 1) : 0;
    const int64_t partials = std::min(target + split_tiles_, split_tiles_ * most_splits);
    total_splits_ = tiles + std::min(target, partials);
    const int64_t partial_rows = partials * p.kv_heads * sizes_.partial_rows;
    counters_at_ = buffer_.Add(sizeof(Counters));
    tiles_at_ = buffer_.Add(tiles * sizeof(Tile));
    splits_at_ = buffer_.Add(total_splits_ * sizeof(Split));
    split_tiles_at_ = buffer_.Add(split_tiles_ * sizeof(Tile));
    stats_at_ = buffer_.Add(partial_rows * sizeof(float2));
    values_at_ = buffer_.Add(partial_rows * PartialWidth<false>(p) * sizeof(float));
  }

  int64_t bytes() const { return buffer_.bytes(); }
  int64_t total_splits() const { return total_splits_; }
  int64_t split_rows() const { return split_tiles_ * sizes_.partial_rows; }

  Schedule In(const LaunchArgs& args) const {
    Schedule s = sizes_;
    s.counters = args.workspace_at<Counters>(counters_at_);
    s.tiles = args.workspace_at<Tile>(tiles_at_);
    s.splits = args.workspace_at<Split>(splits_at_);
    s.split_tiles = args.workspace_at<Tile>(split_tiles_at_);
    s.partial_stats = args.workspace_at<float2>(stats_at_);
    s.partial_values = args.workspace_at<float>(values_at_);
    return s;
  }

 private:
  Schedule sizes_;
  int64_t total_splits_;
  int64_t split_tiles_;
  BufferLayout buffer_;
  int64_t counters_at_, tiles_at_, splits_at_, split_tiles_at_, stats_at_, values_at_;
};

inline gpu::Grid CombineGrid(const Params& p, const ScheduleLayout& layout,
                             const DeviceInfo& device, bool pdl) {
  constexpr int kBlocksPerProcessor = 8;
  const int64_t tasks = layout.split_rows() * p.kv_heads * CeilDiv(p.value_dim, kPartialChannels) *
                        SplitLanes(CeilDiv(p.max_keys, kShortestSplit * kStepKeys));
  const int64_t blocks = CeilDiv(std::max(tasks, CheckAndPadThreads(p)), kCombineThreads);
  return {.blocks = Clamp(blocks, 1, kBlocksPerProcessor * device.processors),
          .threads = kCombineThreads,
          .pdl = pdl};
}

// `attend` is persistent, and `grid` has as many of its blocks as the device runs at once.
// Static, as MakeSchedule is.
static inline Plan PlanSplits(const Problem& problem, const DeviceInfo& device, int tile_rows,
                              gpu::Grid grid, AttendFn attend, CombineFn combine) {
  const Params params = ParamsOf(problem);
  const ScheduleLayout layout(params, tile_rows, grid.blocks);
  const Strides rows = RowStrides(params);
  grid.blocks = Clamp(layout.total_splits() * params.kv_heads, 1, grid.blocks);
  const gpu::Grid schedule_grid = {.blocks = 1, .threads = kScheduleThreads, .pdl = grid.pdl};
  const gpu::Grid combine_grid = CombineGrid(params, layout, device, grid.pdl);
  // At worst each row of a tile has its keys to itself: two FLOPs for each 16-bit value read.
  const Cost worst = WorstCaseCost(problem);
  const auto sharing = static_cast<double>(Clamp(RowsPerSequence(params), 1, tile_rows));
  return Plan{
      .workspace_bytes = layout.bytes(),
      .estimated_seconds =
          EstimateSeconds({worst.flops, worst.bytes + worst.flops / sharing}, device, 1),
      .launch =
          [=](const LaunchArgs& args) {
            const Params p = Bind(params, args);
            const Schedule s = layout.In(args);
            KS_RETURN_IF_ERROR(gpu::Launch(MakeSchedule, schedule_grid, args.stream, p, s));
            KS_RETURN_IF_ERROR(gpu::Launch(attend, grid, args.stream, p, s, rows));
            return gpu::Launch(combine, combine_grid, args.stream, p, s);
          },
  };
}

}  // namespace kernelserve::attention::decode
