// Plans the Hopper prefill kernel: picks a shape and a schedule, and describes the tensors to TMA.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/backends/sm90/sync.cuh"
#include "kernels/core/registry.h"
#include "kernels/ops/attention/mxfp8.h"
#include "kernels/ops/attention/sequence.h"
#include "kernels/ops/attention/sm90/prefill.h"
#include "kernels/ops/attention/sm90/prefill_aligned.h"

namespace kernelserve::attention::prefill {
namespace {

// Positions and task numbers are 32-bit, with room to add a tile or a grid.
constexpr int64_t kMaxCount = int64_t{1} << 30;
// Keeps a token's stride below the one that MakeTokenMap subtracts it from.
constexpr int64_t kMaxHeads = int64_t{1} << 22;

std::string NameOf(const Shape& shape) {
  return StrCat("d", shape.head_dim, "_", shape.rows(), "x", shape.keys);
}

std::vector<std::string> ConfigNames() {
  std::vector<std::string> names;
  for (const Variant& variant : BFloat16Variants()) names.push_back(NameOf(variant.shape));
  return names;
}

Status CheckSupported(const Problem& problem, const Params& p, bool copies_pages) {
  if (WantsMxfp8(problem)) return Decline("it does not round to MXFP8");
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (copies_pages != NeedsPageCopy(p)) {
    return copies_pages ? Decline("it is for paged caches whose head sizes are not multiples of 8")
                        : Decline("it needs head sizes that are multiples of 8 in a paged cache");
  }
  if (std::min<int64_t>({p.head_dim, p.value_dim, p.total_queries(), p.q_heads, p.batch, p.kv_batch,
                         p.max_keys}) == 0) {
    return Decline("it needs at least one query, key, head and channel");
  }
  const int64_t query_rows = p.total_queries() * p.q_heads;
  const int64_t key_rows = problem.input(kK).elements() / p.head_dim;
  if (std::max({query_rows, key_rows, p.max_keys, p.batch, p.kv_batch}) > kMaxCount ||
      p.q_heads > kMaxHeads) {
    return Decline("it takes at most 2^30 rows of queries and of keys, and 2^22 heads");
  }
  return {};
}

// The widest shape takes any values, in slices; the others must hold them whole.
bool Fits(const Shape& shape, const Params& p) {
  constexpr int kWidestValues = 256;
  return p.head_dim <= shape.head_dim &&
         (p.value_dim <= shape.value_dim || shape.value_dim == kWidestValues);
}

// In units that only compare. Taller tiles run faster, but fill the last wave worse.
double RelativeTime(const Variant& variant, const Params& p, const DeviceInfo& device) {
  const int rows = variant.shape.rows();
  const int64_t queries = CeilDiv(p.total_queries(), p.batch);
  // Packed sequences leave half of their last tile empty, on average.
  const double tiles = p.packed_q() ? std::max(1.0, 0.5 + static_cast<double>(queries) / rows)
                                    : static_cast<double>(CeilDiv(queries, rows));
  const double waves = tiles * static_cast<double>(p.batch * p.q_heads) / device.processors;
  // Causal tasks take from all of a full one's time to nearly none, and the short ones fill gaps.
  const double length =
      p.window_right == 0 ? std::max(1.0, waves * (0.5 + 0.5 / tiles)) : std::ceil(waves);
  return length * rows / variant.teraflops;
}

Result<Variant> ChooseVariant(const Params& p, const DeviceInfo& device,
                              const std::string& config) {
  const auto variants = p.dtype == DType::kF16 ? HalfVariants() : BFloat16Variants();
  const auto narrowest =
      std::ranges::find_if(variants, [&](const Variant& one) { return Fits(one.shape, p); });
  if (narrowest == variants.end()) return Decline("it takes head sizes up to 512");
  const Variant* best = nullptr;
  for (const Variant& variant : variants) {
    if (variant.shape.head_dim != narrowest->shape.head_dim) continue;
    if (!config.empty() && config != NameOf(variant.shape)) continue;
    if (best == nullptr || RelativeTime(variant, p, device) < RelativeTime(*best, p, device)) {
      best = &variant;
    }
  }
  if (best == nullptr) return Decline("this configuration is for other head sizes");
  return *best;
}

struct TokenAxes {
  int channels;
  int64_t tokens;
  int64_t heads;
  int64_t outer;
  Strides strides;
};

// TMA gives zeros only past the end of an axis, but a sequence can end anywhere. So the map has two
// token axes with one stride. A box starts n short of the end of the first, which leaves n real
// tokens and then zeros, and the second says where those tokens end. That overshoots by kFar
// tokens; a third axis takes them back, since kFar of its strides are 2^64 less that distance.
// Moving the base back instead gives the same addresses, but faults if the base is unmapped.
Result<TokenMap> MakeTokenMap(const void* data, DType dtype, const TokenAxes& axes, int box) {
  constexpr int64_t kWrapElements = int64_t{1} << 33;  // 2^64 bytes over kFar.
  const Strides& strides = axes.strides;
  const int64_t outer_planes = strides.outer / strides.head;
  KS_ASSIGN_OR_RETURN(
      const CUtensorMap map,
      sm90::MakeTensorMap(data, dtype,
                          {{axes.channels, 1, kChunkColumns},
                           {TokenMap::kFar, strides.token, box},
                           {axes.tokens + 1, strides.token, 1},
                           {TokenMap::kFar + 1, kWrapElements - strides.token, 1},
                           {(axes.outer - 1) * outer_planes + axes.heads, strides.head, 1}}));
  return TokenMap{map, box, static_cast<int>(outer_planes)};
}

Status MakeTokenMaps(const Shape& shape, Args& args) {
  const Params& p = args.p;
  const int box = p.paged() ? std::gcd(static_cast<int>(p.kv_tokens), shape.keys) : shape.keys;
  const int64_t outer = p.paged() ? p.pages : p.kv_batch;
  KS_ASSIGN_OR_RETURN(
      args.q, MakeTokenMap(p.q, p.dtype, {p.head_dim, p.q_tokens, p.q_heads, p.batch, p.q_strides},
                           kGroupRows));
  KS_ASSIGN_OR_RETURN(
      args.k,
      MakeTokenMap(p.k, p.dtype, {p.head_dim, p.kv_tokens, p.kv_heads, outer, p.k_strides}, box));
  KS_ASSIGN_OR_RETURN(
      args.v,
      MakeTokenMap(p.v, p.dtype, {p.value_dim, p.kv_tokens, p.kv_heads, outer, p.v_strides}, box));
  return {};
}

// Everything about a launch but its pointers.
struct Launcher {
  Variant variant;
  Args args = {};
  gpu::Grid grid = {};
  bool claims = false;  // Whether blocks claim tasks from a counter.
  int64_t claimed_at = 0;
  int64_t order_at = 0;
  AlignedCopies copies = {};

  // Returns the workspace's size.
  int64_t LayOutWorkspace(const Problem& problem) {
    BufferLayout workspace;
    if (claims) claimed_at = workspace.Add(sizeof(int));
    if (args.p.has_indices()) order_at = workspace.Add((args.p.batch + 1) * sizeof(OrderEntry));
    copies = AlignedCopies(problem, workspace);
    return workspace.bytes();
  }

  Status operator()(const LaunchArgs& launch) const {
    Args bound = args;
    bound.p = Bind(args.p, launch);
    KS_RETURN_IF_ERROR(copies.CopyIn(launch, bound.p));
    const Params given = bound.p;  // With all the index inputs, for their check.
    KS_RETURN_IF_ERROR(copies.CopyPages(launch, bound.p));
    KS_RETURN_IF_ERROR(MakeTokenMaps(variant.shape, bound));
    if (claims) bound.schedule.claimed = launch.workspace_at<int>(claimed_at);
    if (bound.p.has_indices()) {
      bound.schedule.order = launch.workspace_at<OrderEntry>(order_at);
      KS_RETURN_IF_ERROR(
          LaunchOrdering(given, bound.schedule, variant.shape.rows(), launch.stream));
    } else if (claims) {
      KS_RETURN_IF_ERROR(launch.stream->FillBytes(bound.schedule.claimed, 0, sizeof(int)));
    }
    KS_RETURN_IF_ERROR(gpu::Launch(variant.kernel, grid, launch.stream, bound));
    return copies.CopyOut(launch);
  }
};

Status PlanSchedule(const DeviceInfo& device, Launcher& launcher) {
  const Params& p = launcher.args.p;
  const Shape& shape = launcher.variant.shape;
  const int64_t slices = CeilDiv(p.value_dim, shape.value_dim);
  const int64_t streams = p.q_heads * slices;
  const int64_t tiles = QueryTiling{shape.rows()}.Count(p);
  if (tiles > kMaxCount / streams) return Decline("it takes at most 2^30 tiles of queries");
  const int64_t tasks = tiles * streams;
  const bool even = p.window_left == kUnbounded && p.window_right == kUnbounded;
  const int section_tasks = even ? 1 : 2 * device.processors;
  launcher.args.schedule = {.slices = static_cast<int>(slices),
                            .streams = static_cast<int>(streams),
                            .tiles = static_cast<int>(tiles),
                            .section_tasks = section_tasks};
  // One section is a single run of shrinking tasks, which dealing shares out as well as claiming.
  launcher.claims = p.has_indices() || (!even && tasks >= 2 * section_tasks);
  launcher.grid = {.blocks = std::min<int64_t>(tasks, device.processors),
                   .threads = shape.threads(),
                   .shared_bytes = launcher.variant.shared_bytes,
                   .early_start = p.has_indices()};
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

double EstimateTime(const Problem& problem, const DeviceInfo& device, const Launcher& launcher) {
  constexpr double kShareOfF32Peak = 3;
  // A tile costs the same however few rows and channels it has, and few tiles leave processors
  // idle.
  const Params& p = launcher.args.p;
  const Shape& shape = launcher.variant.shape;
  const double rows = std::min<double>(CeilDiv(p.total_queries(), p.batch), shape.rows());
  const double channels = launcher.args.schedule.slices * (shape.head_dim + shape.value_dim);
  const double used = rows / shape.rows() * (p.head_dim + p.value_dim) / channels *
                      launcher.grid.blocks / device.processors;
  const bool slow_loads = p.mask.present || (p.paged() && p.kv_tokens % 16 != 0);
  return EstimateSeconds(WorstCaseCost(problem), device,
                         kShareOfF32Peak * used / (slow_loads ? 8 : 1));
}

template <bool kCopiesPages>
Result<Plan> PlanPrefill(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckSupported(problem, p, kCopiesPages));
  KS_ASSIGN_OR_RETURN(const Variant variant, ChooseVariant(p, device, options.config));
  Launcher launcher = {variant, {.p = p}};
  launcher.args.even_mask_rows = p.mask.key_stride != 0 && problem.input(kMask).dim(-1) % 2 == 0;
  PlanScaling(launcher.args);
  KS_RETURN_IF_ERROR(PlanSchedule(device, launcher));
  const int64_t workspace_bytes = launcher.LayOutWorkspace(problem);
  if (kCopiesPages && workspace_bytes > options.workspace_limit) {
    return Decline("its copy of the pages needs ", workspace_bytes, " bytes of workspace");
  }
  const Cost copying = {.bytes = kCopiesPages ? 4.0 * workspace_bytes : 0};
  return Plan{.config = NameOf(variant.shape),
              .workspace_bytes = workspace_bytes,
              .estimated_seconds =
                  EstimateTime(problem, device, launcher) + EstimateSeconds(copying, device, 1),
              .launch = launcher};
}

const bool kRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90",
    .doc = "Warp-specialised prefill on Hopper's tensor cores, for f16 and bf16 heads up to 512.",
    .backend = gpu::kBackend,
    .arch = sm90::kArch,
    .priority = kTunedPriority,
    .configs = ConfigNames(),
    .plan = PlanPrefill<false>,
});

const bool kUnalignedRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90_unaligned",
    .doc =
        "attention.sm90 on a copy of the visible keys, for paged caches whose head sizes are not "
        "multiples of 8. Not yet run on a GPU.",
    .backend = gpu::kBackend,
    .arch = sm90::kArch,
    .priority = kUntriedPriority,
    .configs = ConfigNames(),
    .plan = PlanPrefill<true>,
});

}  // namespace
}  // namespace kernelserve::attention::prefill
