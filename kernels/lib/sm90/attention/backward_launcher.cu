// Plans the Hopper backward passes of attention and of HSTU.
#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/sm90/attention/backward.h"
#include "kernels/lib/sm90/attention/prefill_launcher.h"

namespace kernelserve::attention::fmha::backward {
namespace {

// The main kernel's launches.
Result<std::span<const KernelConfig>> ChooseConfigs(const VariantParams& call) {
  const Params& p = call.base;
  if (call.mask_gradient) return Decline("it does not give d_mask");
  if (std::abs(p.scale) < 0x1p-24F || std::abs(p.scale) > 0x1p24F) {
    return Decline("it needs a scale between 2^-24 and 2^24 in size");
  }
  // Capped scores are never shifted by their maximum, so the cap must keep the lse accurate.
  if (p.softcap != 0 && (p.softcap < 0x1p-24F || p.softcap > 1024)) {
    return Decline("it needs a softcap between 2^-24 and 1024");
  }
  if (p.softcap != 0 && p.mask.additive) return Decline("it takes no softcap with a floating mask");
  if (std::max(p.mask.query_stride, MaskBlocks(p).bytes()) > kMaxCount) {
    return Decline("it takes masks of at most 2^30 keys and blocks");
  }
  const int width = std::max(p.head_dim, p.value_dim);
  const auto wide = WideConfigs(p.dtype);
  if (p.head_dim % 8 != 0 || p.value_dim % 8 != 0 || width > wide[0].shape.channels) {
    return Decline("it takes head sizes that are multiples of 8, up to 256");
  }
  const bool sweeps = p.mask.present || p.kv_index.present;
  const auto narrow = Configs(p.dtype);
  const auto fit = std::ranges::find_if(narrow, [&](const KernelConfig& choice) {
    return width <= choice.shape.channels && choice.sweeps == sweeps;
  });
  const auto chosen = fit == narrow.end() ? wide : std::span(fit, 1);
  if (chosen[0].sweeps &&
      (call.softmax_heads < p.q_heads || call.hstu_mask || call.num_targets.present)) {
    return Decline("it takes HSTU's options only with heads up to 128, and without kv_index");
  }
  return chosen;
}

// The call with every stored key as a query, and the queries as its keys.
Params KeysAsQueries(const Params& p) {
  Params swapped;
  swapped.batch = swapped.kv_batch = p.kv_batch;
  swapped.q_tokens = swapped.max_queries = p.kv_tokens;
  swapped.cu_seqlens_q = p.cu_seqlens_k;
  swapped.kv_tokens = p.q_tokens;
  swapped.max_keys = p.max_queries;
  if (!p.kv_index.present) swapped.cu_seqlens_k = p.cu_seqlens_q;
  return swapped;
}

bool OwnsKeys(const KernelConfig& config) { return config.gradients != Gradients::kDq; }

Status MakeTokenMaps(const KernelConfig& config, Args& args) {
  const Params& p = args.p;
  const int columns = config.shape.queries;
  const auto of_queries = [&](const void* data, int dim, const Strides& strides) {
    return MakeTokenMap(data, p.dtype, {dim, p.q_tokens, p.q_heads, p.batch, strides},
                        OwnsKeys(config) ? columns : kTileKeys);
  };
  const auto of_keys = [&](const void* data, int dim, const Strides& strides) {
    return MakeTokenMap(data, p.dtype, {dim, p.kv_tokens, p.kv_heads, p.kv_batch, strides},
                        OwnsKeys(config) ? kTileKeys : columns);
  };
  KS_ASSIGN_OR_RETURN(args.q, of_queries(p.q, p.head_dim, p.q_strides));
  KS_ASSIGN_OR_RETURN(args.d_out, of_queries(args.d_out_data, p.value_dim, p.out_strides));
  KS_ASSIGN_OR_RETURN(args.k, of_keys(p.k, p.head_dim, p.k_strides));
  KS_ASSIGN_OR_RETURN(args.v, of_keys(p.v, p.value_dim, p.v_strides));
  return {};
}

// Everything about the launches but their pointers.
class Launcher {
 public:
  explicit Launcher(Variant call) : call_(std::move(call)) {}

  Status Plan(const DeviceInfo& device) {
    const Problem& as_attention = call_.as_attention();
    const VariantParams& p = call_.params;
    KS_RETURN_IF_ERROR(CheckSizes(as_attention, p.base));
    KS_ASSIGN_OR_RETURN(const auto configs, ChooseConfigs(p));
    config_ = configs[0];
    args_.pointwise = PointwiseOf(p);
    args_.late_gain = p.softmax_heads == 0 ? std::exchange(args_.pointwise.gain, 1.0F) : 1;
    args_.softmax_heads = static_cast<int>(p.softmax_heads);
    const bool capped = p.base.softcap != 0;
    args_.scale_over_cap = capped ? p.base.scale / p.base.softcap : 0;
    // This is far below any lse, yet finite where it is multiplied by 0: a tanh is squared first.
    args_.hidden = capped ? -0x1p63F : -0x1p100F / p.base.scale;
    args_.mask_blocks = MaskBlocks(p.base);
    args_.mask_element_bytes = static_cast<int>(SizeOf(p.base.mask.dtype));
    if (p.softmax_heads > 0 && !call_.has_given_out()) {
      KS_ASSIGN_OR_RETURN(forward_, prefill::PlanSoftmaxHeads(call_, device));
      workspace_.Add(forward_->workspace_bytes());
      out_at_ = workspace_.Add(as_attention.output(kOut).bytes());
      lse_at_ = workspace_.Add(as_attention.output(kLse).bytes());
    }
    for (const KernelConfig& config : configs) KS_RETURN_IF_ERROR(PlanPass(config, device));
    const int64_t slots = args_.query_tiles * p.base.q_heads;
    if (SumsDq()) dq_accum_at_ = workspace_.Add(slots * config_.shape.dq_floats() * sizeof(float));
    statistics_at_ = workspace_.Add(slots * config_.shape.statistics() * sizeof(float));
    claimed_at_ = workspace_.Add(kMostLaunches * sizeof(int));
    mask_blocks_at_ = workspace_.Add(args_.mask_blocks.bytes());
    if (p.base.kv_index.present) {
      readers_at_ = workspace_.Add((p.base.kv_batch + p.base.batch) * sizeof(int));
    }
    return {};
  }

  std::string config() const {
    if (!SumsDq()) return "wide";
    return config_.sweeps ? "sweeps" : "";
  }

  int64_t workspace_bytes() const { return workspace_.bytes(); }

  // A step costs the same however few queries, keys and channels it has.
  double EstimateTime(const DeviceInfo& device) const {
    const Problem& as_attention = call_.as_attention();
    constexpr double kShareOfF32Peak = 3;
    const Params& p = call_.params.base;
    const TileShape& shape = config_.shape;
    const double queries = std::min<double>(CeilDiv(p.total_queries(), p.batch), shape.queries);
    const double used = queries / shape.queries * std::min<double>(p.max_keys, kTileKeys) /
                        kTileKeys * (p.head_dim + p.value_dim) / (2 * shape.channels) *
                        passes_[0].grid.blocks / device.processors;
    const Cost forward = WorstCaseCost(as_attention);
    const Cost cost = {(SumsDq() ? 2.5 : 4) * forward.flops,
                       2 * forward.bytes + 3.0 * workspace_bytes()};
    // For each key sequence, a warp looks through the whole of kv_index.
    constexpr double kSearchSeconds = 1e-8;
    const int64_t searched = p.kv_index.present ? p.batch * CeilDiv(p.kv_batch, 1024) : 0;
    return EstimateSeconds(cost, device, kShareOfF32Peak * used / (p.mask.present ? 2 : 1)) +
           kSearchSeconds * static_cast<double>(searched) +
           (forward_ ? forward_->EstimateTime(as_attention, device) : 0);
  }

  Status operator()(const LaunchArgs& launch) const {
    const VariantParams p = call_.Bind(launch);
    Args args = Bind(p, launch);
    if (forward_) {
      LaunchArgs forward = call_.AttentionArgs(launch);
      forward.outputs[kOut] = args.p.out;
      forward.outputs[kLse] = args.p.lse;
      KS_RETURN_IF_ERROR((*forward_)(forward, p.num_targets));
    }
    KS_RETURN_IF_ERROR(args.mask_blocks.Classify(args.p, launch.workspace_at<void>(mask_blocks_at_),
                                                 launch.stream));
    const auto schedule_of = [&](size_t i) {
      TileSchedule schedule = passes_[i].schedule;
      schedule.claimed = launch.workspace_at<int>(claimed_at_) + i;
      if (args.p.has_indices()) {
        schedule.order = launch.workspace_at<OrderEntry>(passes_[i].order_at);
      }
      return schedule;
    };
    for (size_t i = 0; args.p.has_indices() && i < passes_.size(); ++i) {
      KS_RETURN_IF_ERROR(LaunchOrdering(args.p, i == 0 ? call_.ResultsOf(launch) : Results(),
                                        OwnsKeys(passes_[i].config) ? args.keys : args.p,
                                        schedule_of(i), kTileKeys, launch.stream));
    }
    args.schedule = schedule_of(0);
    KS_RETURN_IF_ERROR(LaunchPreprocess(args, config_, launch.stream));
    for (size_t i = 0; i < passes_.size(); ++i) {
      const Pass& pass = passes_[i];
      args.schedule = schedule_of(i);
      KS_RETURN_IF_ERROR(MakeTokenMaps(pass.config, args));
      KS_RETURN_IF_ERROR(gpu::Launch(pass.config.kernel, pass.grid, launch.stream, args));
    }
    if (SumsDq()) KS_RETURN_IF_ERROR(LaunchPostprocess(args, config_.shape, launch.stream));
    return LaunchTargetCheck(p, launch.stream);
  }

 private:
  // One launch of a main kernel.
  struct Pass {
    KernelConfig config;
    TileSchedule schedule;
    gpu::Grid grid;
    int64_t order_at;
  };

  // Whether dq goes through Args::dq_accum.
  bool SumsDq() const { return config_.gradients == Gradients::kAll; }

  Status PlanPass(const KernelConfig& config, const DeviceInfo& device) {
    const VariantParams& call = call_.params;
    const Params& p = call.base;
    const Params own = OwnsKeys(config) ? KeysAsQueries(p) : p;
    const int64_t heads = OwnsKeys(config) ? p.kv_heads : p.q_heads;
    const int64_t own_tiles = QueryTiling{kTileKeys}.Count(own);
    const int64_t query_tiles = QueryTiling{config.shape.queries}.Count(p);
    if (std::max(own_tiles * heads, query_tiles * p.q_heads) > kMaxCount) {
      return Decline("it takes at most 2^30 tiles of queries and of keys");
    }
    const bool even = !call.hstu_mask && p.mask.query_stride == 0 && p.window_left == kUnbounded &&
                      p.window_right == kUnbounded;
    // A section's heads of queries should stay in L2, so groups make it smaller. That lengthens the
    // launch's tail, which only wide heads repay.
    const int64_t shrink = OwnsKeys(config) ? Clamp(p.group, 1, config.shape.channels / 32) : 1;
    const auto section_tasks = static_cast<int>(CeilDiv(2 * device.processors, shrink));
    args_.query_tiles = static_cast<int>(query_tiles);
    passes_.push_back(
        {.config = config,
         .schedule = {.head_slices = static_cast<int>(heads),
                      .tiles = static_cast<int>(own_tiles),
                      .section_tasks = even ? 1 : section_tasks},
         .grid = {.blocks = std::min<int64_t>(own_tiles * heads, device.processors),
                  .threads = kThreads,
                  .shared_bytes = config.shared_bytes,
                  .pdl = true},
         .order_at = workspace_.Add(p.has_indices() ? (own.batch + 1) * sizeof(OrderEntry) : 0)});
    return {};
  }

  Args Bind(const VariantParams& p, const LaunchArgs& launch) const {
    Args args = args_;
    args.p = p.base;
    args.p.out = forward_ ? launch.workspace_at<void>(out_at_) : const_cast<void*>(p.given_out);
    args.p.lse = forward_ ? launch.workspace_at<float>(lse_at_) : const_cast<float*>(p.given_lse);
    args.keys = KeysAsQueries(p.base);
    args.num_targets = p.num_targets;
    if (p.base.kv_index.present) args.readers = launch.workspace_at<int>(readers_at_);
    if (SumsDq()) args.dq_accum = launch.workspace_at<float>(dq_accum_at_);
    args.statistics = launch.workspace_at<float>(statistics_at_);
    args.d_out_data = p.d_out;
    const Results results = call_.ResultsOf(launch);
    args.dq = results.dq;
    args.dk = results.dk;
    args.dv = results.dv;
    return args;
  }

  Variant call_;
  KernelConfig config_ = {};  // Of the first pass.
  std::vector<Pass> passes_;
  Args args_ = {};
  // Gives `out` and `lse` where the call has softmax heads but not those inputs. Its workspace
  // comes first.
  std::optional<prefill::Launcher> forward_;
  BufferLayout workspace_;
  int64_t out_at_ = 0;
  int64_t lse_at_ = 0;
  int64_t dq_accum_at_ = 0;
  int64_t statistics_at_ = 0;
  int64_t claimed_at_ = 0;
  int64_t mask_blocks_at_ = 0;
  int64_t readers_at_ = 0;
};

Result<Plan> PlanBackward(const Variant& call, const DeviceInfo& device,
                          const PlanOptions& options) {
  Launcher launcher(call);
  KS_RETURN_IF_ERROR(launcher.Plan(device));
  if (launcher.workspace_bytes() > options.workspace_limit) {
    return Decline("its sums of dq need ", launcher.workspace_bytes(), " bytes of workspace");
  }
  return Plan{.config = launcher.config(),
              .workspace_bytes = launcher.workspace_bytes(),
              .estimated_seconds = launcher.EstimateTime(device),
              .launch = launcher};
}

const bool kVariantsRegistered = std::ranges::all_of(Variants(), [](const VariantOp& op) {
  constexpr const char* kDoc =
      "Warp-specialised passes on Hopper's tensor cores, for f16 and bf16 heads up to 128, or 256 "
      "with a softmax. The last bits of dq may differ between runs.";
  return !op.backward || !op.on_hopper ||
         gpu::RegisterSm90Kernel(op.name, kDoc, op.On(PlanBackward));
});

}  // namespace
}  // namespace kernelserve::attention::fmha::backward
