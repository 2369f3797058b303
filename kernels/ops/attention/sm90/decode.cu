// attention.sm90_decode, for few queries against many keys. It is bound by reading the keys, so it
// splits them over the whole device: MakeSchedule, then AttendToSplits, then CombineSplits.
#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/ops/attention/op.h"
#include "kernels/ops/attention/sm90/decode_kernel.cuh"

namespace kernelserve::attention::decode {
namespace {

constexpr int kMaxDim = 256;
constexpr int kTileRows = kWarps * kWarpRows;
// A large call is cut into this many splits for each block that can run at once.
constexpr int kWaves = 4;
// Positions and counts are 32-bit in these kernels.
constexpr int64_t kMaxCount = int64_t{1} << 30;

using AttendFn = void (*)(Params, Schedule, Strides);
using CombineFn = void (*)(Params, Schedule);

struct KernelConfig {
  int blocks_per_processor;
  int shared_bytes;
  AttendFn attend;
  CombineFn combine;
};

template <int kDim, bool kAligned>
KernelConfig ConfigOf(DType dtype) {
  return gpu::Dispatch16Bit(dtype, [&]<typename T>() {
    return KernelConfig{kBlocksPerProcessor<kDim>, sizeof(StorageFor<kDim, kAligned>),
                        AttendToSplits<T, kDim, kAligned>, CombineSplits<T, kAligned>};
  });
}

template <bool kAligned>
KernelConfig ChooseConfig(const Params& p) {
  const int dim = std::max(p.head_dim, p.value_dim);
  if (dim <= 64) return ConfigOf<64, kAligned>(p.dtype);
  return dim <= 128 ? ConfigOf<128, kAligned>(p.dtype) : ConfigOf<kMaxDim, kAligned>(p.dtype);
}

QueryTiling TilingOf(const Params& p) { return {kTileRows, p.group}; }

// Of a typical sequence.
int64_t RowsPerSequence(const Params& p) {
  return CeilDiv(p.total_queries(), std::max<int64_t>(p.batch, 1)) * p.group;
}

Status CheckSupported(const Problem& problem, const Params& p, bool aligned) {
  KS_RETURN_IF_ERROR(DeclineOptions(problem));
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  for (const int dim : {p.head_dim, p.value_dim}) {
    if (dim == 0 || dim > kMaxDim) return Decline("it needs head sizes from 1 to ", kMaxDim);
  }
  if (aligned != (p.head_dim % kChunk == 0 && p.value_dim % kChunk == 0)) {
    return aligned ? Decline("it needs head sizes that are multiples of ", kChunk)
                   : Decline("it is for head sizes that are not multiples of ", kChunk);
  }
  if (p.q_heads == 0) return Decline("it needs at least one head");
  const int64_t key_rows = problem.input(kK).elements() / p.head_dim;
  if (std::max({key_rows, p.max_keys, p.total_queries() * p.q_heads}) >= kMaxCount ||
      TilingOf(p).Count(p) >= kMaxCount / p.kv_heads) {
    return Decline("it needs fewer than 2^30 rows of queries and of keys");
  }
  return {};
}

Strides RowStrides(const Params& p) {
  const Strides& k = p.k_strides;
  return {k.outer / p.head_dim, k.token / p.head_dim, k.head / p.head_dim};
}

// The sizes of a Schedule and the places of its arrays, for the most that it can come to hold.
class ScheduleLayout {
 public:
  ScheduleLayout(const Params& p, int64_t blocks) {
    const int64_t tiles = TilingOf(p).Count(p);
    const int64_t target = std::max<int64_t>(kWaves * blocks / p.kv_heads, 1);
    sizes_ = {.tiling = TilingOf(p),
              .tile_count = static_cast<int>(tiles),
              .wave_splits = static_cast<int>(std::max<int64_t>(blocks / p.kv_heads, 1)),
              .target_splits = static_cast<int>(target),
              .partial_rows = static_cast<int>(Clamp(p.max_queries * p.group, 1, kTileRows))};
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

gpu::Grid CombineGrid(const Params& p, const ScheduleLayout& layout, const DeviceInfo& device) {
  constexpr int kBlocksPerProcessor = 8;
  const int64_t tasks = layout.split_rows() * p.kv_heads * CeilDiv(p.value_dim, kPartialChannels) *
                        SplitLanes(CeilDiv(p.max_keys, kShortestSplit * kStepKeys));
  const int64_t blocks = CeilDiv(std::max(tasks, CheckAndPadThreads(p)), kCombineThreads);
  return {.blocks = Clamp(blocks, 1, kBlocksPerProcessor * device.processors),
          .threads = kCombineThreads,
          .pdl = true};
}

template <bool kAligned>
Result<Plan> PlanDecode(const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& /*options*/) {
  const Params params = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckSupported(problem, params, kAligned));
  const KernelConfig config = ChooseConfig<kAligned>(params);
  const int64_t blocks = int64_t{config.blocks_per_processor} * device.processors;
  const ScheduleLayout layout(params, blocks);
  const Strides rows = RowStrides(params);
  const gpu::Grid attend_grid = {
      .blocks = Clamp(layout.total_splits() * params.kv_heads, 1, blocks),
      .threads = kThreads,
      .shared_bytes = config.shared_bytes,
      .pdl = true};
  const gpu::Grid combine_grid = CombineGrid(params, layout, device);
  // At worst each row of a tile has its keys to itself: two FLOPs for each 16-bit value read.
  const Cost worst = WorstCaseCost(problem);
  const auto sharing = static_cast<double>(Clamp(RowsPerSequence(params), 1, kTileRows));
  return Plan{
      .workspace_bytes = layout.bytes(),
      .estimated_seconds =
          EstimateSeconds({worst.flops, worst.bytes + worst.flops / sharing}, device, 1),
      .launch =
          [=](const LaunchArgs& args) {
            const Params p = Bind(params, args);
            const Schedule s = layout.In(args);
            KS_RETURN_IF_ERROR(gpu::Launch(MakeSchedule,
                                           {.blocks = 1, .threads = kScheduleThreads, .pdl = true},
                                           args.stream, p, s));
            KS_RETURN_IF_ERROR(gpu::Launch(config.attend, attend_grid, args.stream, p, s, rows));
            return gpu::Launch(config.combine, combine_grid, args.stream, p, s);
          },
  };
}

// This kernel goes ahead of the prefill kernel while a sequence's rows fit one tile. With more rows
// it still wins on long keys where that kernel, which gives each query head's tile to one
// processor, would run mostly empty tiles or leave processors idle.
int PriorityFor(const Problem& problem, const DeviceInfo& device) {
  constexpr int kPrefillTileRows = 128;
  constexpr int kPrefillTilesPerTile = 3;  // As many take the time of one tile here.
  constexpr int kLongKeys = 2048;
  const Params p = ParamsOf(problem);
  const int64_t rows = RowsPerSequence(p);
  const int64_t tiles = p.batch * CeilDiv(rows, kTileRows) * p.kv_heads;
  const int64_t prefill_tiles = p.batch * CeilDiv(rows / p.group, kPrefillTileRows) * p.q_heads;
  const bool wins = rows <= kTileRows ||
                    (std::min(p.max_keys, p.window_left) >= kLongKeys &&
                     kPrefillTilesPerTile * tiles < RoundUp(prefill_tiles, device.processors));
  return wins ? kTunedPriority + 1 : kTunedPriority - 1;
}

const bool kRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90_decode",
    .doc = "Split-KV decode for f16 and bf16, with a group's query heads as tensor-core rows.",
    .backend = Backend::kCuda,
    .arch = sm90::kArch,
    .priority = kTunedPriority - 1,
    .plan = PlanDecode<true>,
    .priority_for = PriorityFor,
});

const bool kUnalignedRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90_decode_unaligned",
    .doc = "Split-KV decode for head sizes up to 256 that are not multiples of 8, with no copy of "
           "the cache.",
    .backend = Backend::kCuda,
    .arch = sm90::kArch,
    .priority = kTunedPriority - 1,
    .plan = PlanDecode<false>,
    .priority_for = PriorityFor,
});

}  // namespace
}  // namespace kernelserve::attention::decode
