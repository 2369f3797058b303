#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>
#include <vector>

#include "kernels/lib/sm90/attention/prefill_launcher.h"
#include "kernels/lib/sm90/section_clock.cuh"

namespace kernelserve::attention::fmha::prefill {
namespace {

std::string NameOf(const TileShape& shape) {
  return StrCat("d", shape.head_dim, "_", shape.rows(), "x", shape.keys,
                shape.skips ? "_skip" : "");
}

// The widest shape takes any values, in slices; the others must hold them whole.
bool Fits(const TileShape& shape, const Params& p) {
  constexpr int kWidestValues = 256;
  return p.head_dim <= shape.head_dim && (p.value_dim <= shape.value_dim ||
                                          shape.value_dim == kWidestValues || shape.value_dim == 0);
}

// In the time of a task that sees every key. Causal tasks take from all of that to nearly none.
// They run longest first, and a few of them for each processor seldom come out even.
double CausalMakespan(double tiles, int64_t heads, int processors) {
  constexpr double kManyWaves = 4;
  const double waves = tiles * static_cast<double>(heads) / processors;
  if (waves > kManyWaves) return waves * (0.5 + 0.5 / tiles);
  std::priority_queue<double, std::vector<double>, std::greater<>> ends(
      {}, std::vector<double>(processors));
  double last = 0;
  for (auto task = static_cast<int64_t>(std::ceil(tiles)) * heads; task > 0; --task) {
    const double end =
        ends.top() + std::min(static_cast<double>(CeilDiv(task, heads)) / tiles, 1.0);
    ends.pop();
    ends.push(end);
    last = std::max(last, end);
  }
  return last;
}

// In units that only compare. Taller tiles run faster, but fill the last wave worse.
double RelativeTime(const KernelConfig& choice, const Params& p, const DeviceInfo& device) {
  const int rows = choice.shape.rows();
  const int64_t queries = std::max<int64_t>(CeilDiv(p.total_queries(), p.batch), 1);
  // Packed sequences leave half of their last tile empty, on average.
  const double tiles = p.packed_q() && p.batch > 1
                           ? std::max(1.0, 0.5 + static_cast<double>(queries) / rows)
                           : static_cast<double>(CeilDiv(queries, rows));
  const int64_t heads = p.batch * p.q_heads;
  const double length = p.window_right == 0
                            ? CausalMakespan(tiles, heads, device.processors)
                            : std::ceil(tiles * static_cast<double>(heads) / device.processors);
  return length * rows / choice.teraflops;
}

Result<KernelConfig> ChooseConfig(const Params& p, std::span<const KernelConfig> configs,
                                  const DeviceInfo& device, const std::string& config) {
  const auto narrowest =
      std::ranges::find_if(configs, [&](const KernelConfig& one) { return Fits(one.shape, p); });
  if (narrowest == configs.end())
    return Decline("it takes head sizes up to ", configs.back().shape.head_dim);
  const bool can_skip = p.mask.present && MaskBlocks(p).bytes() <= kMaxCount;
  // Sorting the mask's blocks is one more launch, which a single tile of keys does not repay.
  const auto rank = [&](const KernelConfig& choice) {
    return std::pair(choice.shape.skips != (p.max_keys > narrowest->shape.keys),
                     RelativeTime(choice, p, device));
  };
  const KernelConfig* best = nullptr;
  for (const KernelConfig& choice : configs) {
    if (choice.shape.head_dim != narrowest->shape.head_dim) continue;
    if (!config.empty() && config != NameOf(choice.shape)) continue;
    if (choice.shape.skips && !can_skip) continue;
    if (best == nullptr || rank(choice) < rank(*best)) best = &choice;
  }
  if (best == nullptr) return Decline("this configuration is for other head sizes, or for a mask");
  return *best;
}

Status MakeTokenMaps(const TileShape& shape, Args& args) {
  const Params& p = args.p;
  const int box = p.paged() ? std::gcd(static_cast<int>(p.kv_tokens), shape.keys) : shape.keys;
  const int64_t outer = p.paged() ? p.pages : p.kv_batch;
  KS_ASSIGN_OR_RETURN(
      args.q, MakeTokenMap(p.q, p.dtype, {p.head_dim, p.q_tokens, p.q_heads, p.batch, p.q_strides},
                           kWarpgroupRows));
  KS_ASSIGN_OR_RETURN(
      args.k,
      MakeTokenMap(p.k, p.dtype, {p.head_dim, p.kv_tokens, p.kv_heads, outer, p.k_strides}, box));
  KS_ASSIGN_OR_RETURN(
      args.v,
      MakeTokenMap(p.v, p.dtype, {p.value_dim, p.kv_tokens, p.kv_heads, outer, p.v_strides}, box));
  return {};
}

// The exponential takes the scale for free, if that is positive and nothing comes between them.
void PlanScaling(Args& args) {
  const Params& p = args.p;
  const bool foldable = p.scale > 0 && std::isnormal(p.scale) && std::isnormal(2 * p.scale);
  args.scale_first = !foldable || p.softcap != 0 || p.mask.additive;
  args.early_scale = p.softcap == 0 ? p.scale : p.scale / p.softcap;
  args.late_scale = args.scale_first ? 1 : p.scale;
}

}  // namespace

std::vector<std::string> ConfigNames(std::span<const KernelConfig> configs) {
  std::vector<std::string> names;
  for (const KernelConfig& choice : configs) names.push_back(NameOf(choice.shape));
  return names;
}

Result<Launcher> Launcher::Make(const Problem& problem, const Params& p, Range heads,
                                std::span<const KernelConfig> configs, const DeviceInfo& device,
                                const std::string& config) {
  Launcher launcher;
  KS_ASSIGN_OR_RETURN(launcher.config_, ChooseConfig(p, configs, device, config));
  launcher.args_.p = p;
  launcher.args_.even_mask_rows = p.mask.key_stride != 0 && problem.input(kMask).dim(-1) % 2 == 0;
  PlanScaling(launcher.args_);
  KS_RETURN_IF_ERROR(launcher.PlanSchedule(heads, device));
  // The copies come first, so that launches for different heads agree on where the output's is.
  BufferLayout& workspace = launcher.workspace_;
  launcher.copies_ = AlignedCopies(problem, workspace);
  if (launcher.claims_) launcher.claimed_at_ = workspace.Add(sizeof(int));
  if (p.has_indices()) launcher.order_at_ = workspace.Add((p.batch + 1) * sizeof(OrderEntry));
  if (launcher.config_.shape.skips) {
    launcher.args_.mask_blocks = MaskBlocks(p);
    launcher.mask_blocks_at_ = workspace.Add(launcher.args_.mask_blocks.bytes());
  }
  return launcher;
}

Status Launcher::PlanSchedule(Range heads, const DeviceInfo& device) {
  const Params& p = args_.p;
  const TileShape& shape = config_.shape;
  const int64_t slices = shape.value_dim == 0 ? 1 : CeilDiv(p.value_dim, shape.value_dim);
  const int64_t head_slices = heads.size() * slices;
  const int64_t tiles = QueryTiling{shape.rows()}.Count(p);
  if (tiles > kMaxCount / head_slices) return Decline("it takes at most 2^30 tiles of queries");
  const int64_t tasks = tiles * head_slices;
  const bool even = !shape.skips && p.window_left == kUnbounded && p.window_right == kUnbounded;
  const int section_tasks = even ? 1 : 2 * device.processors;
  args_.schedule = {.first_head = static_cast<int>(heads.begin),
                    .slices = static_cast<int>(slices),
                    .head_slices = static_cast<int>(head_slices),
                    .tiles = static_cast<int>(tiles),
                    .section_tasks = section_tasks};
  // One section is a single run of shrinking tasks, which dealing shares out as well as claiming.
  claims_ = p.has_indices() || (!even && tasks >= 2 * section_tasks);
  grid_ = {.blocks = std::min<int64_t>(tasks, device.processors),
           .threads = shape.threads(),
           .shared_bytes = config_.shared_bytes,
           .pdl = p.has_indices() || shape.skips};
  return {};
}

std::string Launcher::config() const { return NameOf(config_.shape); }

double Launcher::EstimateTime(const Problem& problem, const DeviceInfo& device) const {
  constexpr double kShareOfF32Peak = 3;
  // A tile costs the same however few rows and channels it has, and few tiles leave processors
  // idle.
  const Params& p = args_.p;
  const TileShape& shape = config_.shape;
  const double rows = std::min<double>(CeilDiv(p.total_queries(), p.batch), shape.rows());
  const double channels = args_.schedule.slices * (shape.head_dim + shape.value_dim);
  const double used = rows / shape.rows() * (p.head_dim + p.value_dim) / channels * grid_.blocks /
                      device.processors;
  const bool slow_loads = p.mask.present || (p.paged() && p.kv_tokens % 16 != 0);
  return EstimateSeconds(WorstCaseCost(problem), device,
                         kShareOfF32Peak * used / (slow_loads ? 8 : 1));
}

Status Launcher::operator()(const LaunchArgs& launch, const IndexArray& num_targets,
                            const Pointwise& pointwise) const {
  Args bound = args_;
  bound.p = Bind(args_.p, launch);
  bound.num_targets = num_targets;
  bound.pointwise = pointwise;
  return Launch(bound, launch);
}

Status Launcher::LaunchOn(const Params& p, float2* statistics, const LaunchArgs& launch) const {
  Args bound = args_;
  bound.p = p;
  bound.statistics = statistics;
  return Launch(bound, launch);
}

Status Launcher::Launch(Args& bound, const LaunchArgs& launch) const {
  KS_RETURN_IF_ERROR(copies_.CopyIn(launch, bound.p));
  const Params given = bound.p;  // With all the index inputs, for their check.
  KS_RETURN_IF_ERROR(copies_.CopyPages(launch, bound.p));
  KS_RETURN_IF_ERROR(MakeTokenMaps(config_.shape, bound));
  if (claims_) bound.schedule.claimed = launch.workspace_at<int>(claimed_at_);
  if (bound.p.has_indices()) {
    bound.schedule.order = launch.workspace_at<OrderEntry>(order_at_);
    KS_RETURN_IF_ERROR(LaunchOrdering(given, ForwardResults(given), given, bound.schedule,
                                      config_.shape.rows(), launch.stream));
  } else if (claims_) {
    KS_RETURN_IF_ERROR(launch.stream->FillBytes(bound.schedule.claimed, 0, sizeof(int)));
  }
  KS_RETURN_IF_ERROR(bound.mask_blocks.Classify(bound.p, launch.workspace_at<void>(mask_blocks_at_),
                                                launch.stream));
  KS_RETURN_IF_ERROR(sm90::BindSectionCounters(bound.counters));
  KS_RETURN_IF_ERROR(gpu::Launch(config_.kernel, grid_, launch.stream, bound));
  return copies_.CopyOut(launch);
}

}  // namespace kernelserve::attention::fmha::prefill
