#include "kernels/lib/reduce/sm90/plan.h"

#include <array>
#include <bit>
#include <span>

#include "kernels/core/registry.h"

namespace kernelserve::reduction {
namespace {

constexpr int kReservedBytes = 1024;  // Of shared memory, by the system for each block.
constexpr int kMaxGpcs = 8;

using Tiles = ClusterKernel::Tiles;

// Three for rows and three for columns, in order of preference. The others run only by name, and
// the last two read even the selftest's small cases twice.
// clang-format off
constexpr auto kConfigs = std::to_array<ClusterConfig>({
    {4, 256, 16}, {3, 256, 16}, {2, 512, 16},
    {3, 256, 16, 64}, {3, 256, 16, 128}, {2, 256, 16, 64},
    {4, 256, 16, 64}, {2, 512, 16, 64}, {2, 256, 8}, {3, 256, 2}, {3, 256, 8, 128}});
// clang-format on

Result<TileShape> TileOf(const ReduceShape& shape, DType dtype, int column_bytes) {
  // Below these numbers of vectors, merging and the ends of segments cost more than a second read.
  constexpr int kMinTile = 1024;
  constexpr int kMinAlignedSegment = 8;
  constexpr int kMinUnalignedSegment = 64;
  constexpr int kMaxTile = 1 << 20;  // So that an f32 counts every element.

  if (shape.elements() == 0) return Decline("it needs some values");
  const int64_t per_vector = kVectorBytes / SizeOf(dtype);
  const bool aligned = shape.width() % per_vector == 0;
  TileShape tile = {.count = shape.results};
  int64_t segments = shape.rows_per_result();
  int64_t length = shape.length;
  int64_t stride = segments == 1 ? length : shape.results * length;
  if (!shape.contiguous()) {
    if (!aligned) return Decline("it needs rows of a multiple of 16 bytes");
    segments = shape.length;
    length = std::min<int64_t>(column_bytes / SizeOf(dtype), std::bit_ceil<uint64_t>(shape.inner));
    stride = shape.inner;
    tile.columns = static_cast<int>(length);
    tile.count = shape.outer * CeilDiv(shape.inner, length);
  } else if (length / per_vector < (aligned ? kMinAlignedSegment : kMinUnalignedSegment)) {
    return Decline("it needs longer runs of neighbouring values");
  }
  const int64_t vectors = length / per_vector;
  if (segments * vectors < kMinTile || segments * vectors > kMaxTile) {
    return Decline("it needs from 16 KiB to 16 MiB in a row, a channel or a tile of columns");
  }
  if (segments * stride > UINT32_MAX - 2 * per_vector) {
    return Decline("it needs a channel or a column to lie within 2^32 elements");
  }
  tile.segments = static_cast<int>(segments);
  tile.segment_vectors = static_cast<int>(vectors);
  tile.segment_length = static_cast<uint32_t>(length);
  tile.segment_stride = static_cast<uint32_t>(stride);
  if (shape.contiguous()) {
    tile.magic_shift = static_cast<int>(std::bit_width<uint64_t>(vectors - 1)) - 1;
    tile.magic = static_cast<uint32_t>(CeilDiv(int64_t{1} << (32 + tile.magic_shift), vectors));
  }
  return tile;
}

// A quarter of the tiles that run at once. From further ahead, the stores in between push the
// prefetched cache lines out of L2.
int PrefetchDistance(const ClusterPlan& plan, const DeviceInfo& device) {
  // The registers allow two of the largest blocks.
  const int64_t blocks_per_sm = std::min<int64_t>(
      2 * kMaxThreads / plan.config.threads,
      (device.shared_memory_bytes + kReservedBytes) / (plan.shared_bytes() + kReservedBytes));
  const int64_t running = blocks_per_sm * device.processors / plan.cluster;
  return plan.tile.count > running ? static_cast<int>(CeilDiv(running, 4)) : 0;
}

// Takes the smallest cluster that holds a tile and leaves no multiprocessor idle, as far as
// `config` allows.
Result<ClusterPlan> PlanWith(const ReduceShape& shape, DType dtype, const ClusterConfig& config,
                             const DeviceInfo& device) {
  if (shape.contiguous() != (config.column_bytes == 0)) {
    return Decline("that configuration is for another axis");
  }
  ClusterPlan plan = {.config = config};
  KS_ASSIGN_OR_RETURN(plan.tile, TileOf(shape, dtype, config.column_bytes));
  const int step_vectors = kStepVectors * config.threads;
  const int64_t block_bytes =
      (device.shared_memory_bytes + kReservedBytes) / config.blocks_per_sm - kReservedBytes;
  const auto capacity = static_cast<int>((block_bytes - plan.scratch_bytes()) / kVectorBytes);

  // A cluster lies within one GPC, and the largest GPC has at least the average size.
  const int max_cluster = std::min(config.max_cluster, CeilDiv(device.processors, kMaxGpcs));
  for (;; plan.cluster *= 2) {
    plan.block_vectors = RoundUp(CeilDiv(plan.tile.vectors(), plan.cluster), 32);
    const bool idles = plan.blocks() < device.processors && plan.block_vectors > step_vectors;
    if (2 * plan.cluster > max_cluster || (plan.block_vectors <= capacity && !idles)) break;
  }
  plan.steps = CeilDiv(plan.block_vectors, step_vectors);
  plan.stages = plan.block_vectors <= capacity ? plan.steps : capacity / step_vectors;
  if (!plan.holds_tile() && plan.stages < kStepsInFlight)
    return Decline("it needs more shared memory");
  if (plan.blocks() > INT32_MAX) return Decline("it needs fewer rows");
  plan.prologue_steps = std::max(plan.stages, kStepsInFlight);
  // Column tiles are slower with a prefetch.
  if (shape.contiguous()) plan.prefetch_distance = PrefetchDistance(plan, device);
  return plan;
}

// The portable kernel spreads any row over the whole device, and its second read costs no more than
// this one's. Its three launches take as long as a thread here needs for about kMaxValues.
bool BeatsPortable(const ClusterPlan& plan, DType dtype, const DeviceInfo& device) {
  constexpr int kMaxValues = 96;
  const bool fills_device = plan.blocks() >= device.processors;
  if (plan.tile.columns > 1) return fills_device || plan.holds_tile();
  if (fills_device) return 2 * plan.stages >= plan.steps;
  return plan.block_vectors * (kVectorBytes / SizeOf(dtype)) <= kMaxValues * plan.config.threads;
}

// With the configuration called `name`. If that is empty, with the first preferred one that holds a
// whole tile, or else the last.
Result<ClusterPlan> PlanClusters(const ClusterKernel& kernel, const Problem& problem,
                                 const std::string& name, const DeviceInfo& device) {
  constexpr int kShortColumn = 512;
  KS_ASSIGN_OR_RETURN(const ReduceShape shape, kernel.shape(problem));
  if (kernel.tiles != Tiles::kChannels && shape.fits_in_registers()) {
    return Decline("it needs rows that are too long for one block's registers");
  }
  const DType dtype = problem.input(0).dtype;
  const auto named = std::ranges::find(kConfigs, name, &ClusterConfig::name);
  if (named != kConfigs.end()) return PlanWith(shape, dtype, *named, device);
  // Channels are slower on the first. On short columns, its narrow tile leaves a block little work.
  const auto preferred = std::span(kConfigs).subspan(shape.contiguous() ? 0 : 3, 3);
  const bool skips_first =
      shape.contiguous() ? kernel.tiles == Tiles::kChannels : shape.length < kShortColumn;
  for (size_t i = skips_first ? 1 : 0;; ++i) {
    Result<ClusterPlan> plan = PlanWith(shape, dtype, preferred[i], device);
    if (i + 1 == preferred.size() || (plan.ok() && plan->holds_tile())) return plan;
  }
}

}  // namespace

bool RegisterClusterKernel(const ClusterKernel& kernel) {
  Kernel entry = {
      .op = kernel.op,
      .name = kernel.op + ".sm90",
      .doc = "A cluster holds a long row, a channel or a tile of columns in shared memory.",
      .backend = Backend::kCuda,
      .arch = "sm_90",
      .priority = kTunedPriority};
  for (const ClusterConfig& config : kConfigs) {
    if (config.column_bytes > 0 && kernel.tiles != Tiles::kRowsOrColumns) continue;
    entry.configs.push_back(config.name());
  }
  entry.plan = [kernel](const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& options) -> Result<Plan> {
    KS_ASSIGN_OR_RETURN(const ClusterPlan plan,
                        PlanClusters(kernel, problem, options.config, device));
    const Cost cost = {.bytes = 3.0 * static_cast<double>(problem.input(0).bytes())};
    return Plan{.config = plan.config.name(),
                .estimated_seconds = EstimateSeconds(cost, device, 1),
                .launch = kernel.launch(problem, plan)};
  };
  entry.priority_for = [kernel](const Problem& problem, const DeviceInfo& device) {
    const Result<ClusterPlan> plan = PlanClusters(kernel, problem, "", device);
    const bool faster = plan.ok() && BeatsPortable(*plan, problem.input(0).dtype, device);
    return faster ? kTunedPriority : kPortablePriority - 1;
  };
  return RegisterKernel(std::move(entry));
}

}  // namespace kernelserve::reduction
