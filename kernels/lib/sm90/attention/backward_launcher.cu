// Plans the Hopper backward passes of attention and of HSTU.
#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/sm90/attention/backward.h"
#include "kernels/lib/sm90/attention/prefill_launcher.h"

namespace kernelserve::attention::fmha::backward {
namespace {

Result<KernelConfig> ChooseConfig(const Params& p) {
  if (p.mask.present || p.kv_index.present) return Decline("it takes no mask and no kv_index");
  if (std::abs(p.scale) < 0x1p-24F || std::abs(p.scale) > 0x1p24F) {
    return Decline("it needs a scale between 2^-24 and 2^24 in size");
  }
  // Capped scores are never shifted by their maximum, so the cap must keep the lse accurate.
  if (p.softcap != 0 && (p.softcap < 0x1p-24F || p.softcap > 1024)) {
    return Decline("it needs a softcap between 2^-24 and 1024");
  }
  for (const KernelConfig& choice : Configs(p.dtype)) {
    const auto fits = [&](int dim) { return dim % 8 == 0 && dim <= choice.shape.channels; };
    if (fits(p.head_dim) && fits(p.value_dim)) return choice;
  }
  return Decline("it takes head sizes that are multiples of 8, up to 128");
}

// The call with every stored key as a query, and the queries as its keys.
Params KeysAsQueries(const Params& p) {
  Params swapped;
  swapped.batch = swapped.kv_batch = p.batch;
  swapped.q_tokens = swapped.max_queries = p.kv_tokens;
  swapped.cu_seqlens_q = p.cu_seqlens_k;
  swapped.kv_tokens = p.q_tokens;
  swapped.max_keys = p.max_queries;
  swapped.cu_seqlens_k = p.cu_seqlens_q;
  return swapped;
}

Status MakeTokenMaps(const TileShape& shape, Args& args) {
  const Params& p = args.p;
  const auto of_queries = [&](const void* data, int dim, const Strides& strides) {
    return MakeTokenMap(data, p.dtype, {dim, p.q_tokens, p.q_heads, p.batch, strides},
                        shape.queries);
  };
  const auto of_keys = [&](const void* data, int dim, const Strides& strides) {
    return MakeTokenMap(data, p.dtype, {dim, p.kv_tokens, p.kv_heads, p.batch, strides}, kTileKeys);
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
    KS_ASSIGN_OR_RETURN(config_, ChooseConfig(p.base));
    args_.pointwise = PointwiseOf(p);
    args_.late_gain = p.softmax_heads == 0 ? std::exchange(args_.pointwise.gain, 1.0F) : 1;
    args_.softmax_heads = static_cast<int>(p.softmax_heads);
    const bool capped = p.base.softcap != 0;
    args_.scale_over_cap = capped ? p.base.scale / p.base.softcap : 0;
    // This is far below any lse, yet finite where it is multiplied by 0: a tanh is squared first.
    args_.hidden = capped ? -0x1p63F : -0x1p100F / p.base.scale;
    KS_RETURN_IF_ERROR(PlanTasks(device));
    if (p.softmax_heads > 0 && !call_.has_given_out()) {
      KS_ASSIGN_OR_RETURN(forward_, prefill::PlanSoftmaxHeads(call_, device));
      workspace_.Add(forward_->workspace_bytes());
      out_at_ = workspace_.Add(as_attention.output(kOut).bytes());
      lse_at_ = workspace_.Add(as_attention.output(kLse).bytes());
    }
    const int64_t slots = args_.query_tiles * p.base.q_heads;
    dq_accum_at_ = workspace_.Add(slots * config_.shape.dq_floats() * sizeof(float));
    statistics_at_ = workspace_.Add(slots * config_.shape.statistics() * sizeof(float));
    claimed_at_ = workspace_.Add(sizeof(int));
    if (p.base.has_indices()) {
      order_at_ = workspace_.Add((p.base.batch + 1) * sizeof(OrderEntry));
    }
    return {};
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
                        grid_.blocks / device.processors;
    const Cost forward = WorstCaseCost(as_attention);
    const Cost cost = {2.5 * forward.flops, 2 * forward.bytes + 3.0 * workspace_bytes()};
    return EstimateSeconds(cost, device, kShareOfF32Peak * used) +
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
    KS_RETURN_IF_ERROR(MakeTokenMaps(config_.shape, args));
    if (args.schedule.order != nullptr) {
      KS_RETURN_IF_ERROR(LaunchOrdering(args.p, call_.ResultsOf(launch), args.keys, args.schedule,
                                        kTileKeys, launch.stream));
    }
    KS_RETURN_IF_ERROR(LaunchPreprocess(args, config_.shape, launch.stream));
    KS_RETURN_IF_ERROR(gpu::Launch(config_.kernel, grid_, launch.stream, args));
    KS_RETURN_IF_ERROR(LaunchPostprocess(args, config_.shape, launch.stream));
    return LaunchTargetCheck(p, launch.stream);
  }

 private:
  Status PlanTasks(const DeviceInfo& device) {
    const VariantParams& call = call_.params;
    const Params& p = call.base;
    const int64_t key_tiles = QueryTiling{kTileKeys}.Count(KeysAsQueries(p));
    const int64_t query_tiles = QueryTiling{config_.shape.queries}.Count(p);
    if (std::max(key_tiles * p.kv_heads, query_tiles * p.q_heads) > kMaxCount) {
      return Decline("it takes at most 2^30 tiles of queries and of keys");
    }
    const bool even =
        !call.hstu_mask && p.window_left == kUnbounded && p.window_right == kUnbounded;
    args_.query_tiles = static_cast<int>(query_tiles);
    args_.schedule = {.head_slices = static_cast<int>(p.kv_heads),
                      .tiles = static_cast<int>(key_tiles),
                      .section_tasks = even ? 1 : 2 * device.processors};
    grid_ = {.blocks = std::min<int64_t>(key_tiles * p.kv_heads, device.processors),
             .threads = kThreads,
             .shared_bytes = config_.shared_bytes,
             .pdl = true};
    return {};
  }

  Args Bind(const VariantParams& p, const LaunchArgs& launch) const {
    Args args = args_;
    args.p = p.base;
    args.p.out = forward_ ? launch.workspace_at<void>(out_at_) : const_cast<void*>(p.given_out);
    args.p.lse = forward_ ? launch.workspace_at<float>(lse_at_) : const_cast<float*>(p.given_lse);
    args.keys = KeysAsQueries(p.base);
    args.num_targets = p.num_targets;
    args.schedule.claimed = launch.workspace_at<int>(claimed_at_);
    if (p.base.has_indices()) {
      args.schedule.order = launch.workspace_at<OrderEntry>(order_at_);
    }
    args.dq_accum = launch.workspace_at<float>(dq_accum_at_);
    args.statistics = launch.workspace_at<float>(statistics_at_);
    args.d_out_data = p.d_out;
    const Results results = call_.ResultsOf(launch);
    args.dq = results.dq;
    args.dk = results.dk;
    args.dv = results.dv;
    return args;
  }

  Variant call_;
  KernelConfig config_ = {};
  Args args_ = {};
  gpu::Grid grid_;
  // Gives `out` and `lse` where the call has softmax heads but not those inputs. Its workspace
  // comes first.
  std::optional<prefill::Launcher> forward_;
  BufferLayout workspace_;
  int64_t out_at_ = 0;
  int64_t lse_at_ = 0;
  int64_t dq_accum_at_ = 0;
  int64_t statistics_at_ = 0;
  int64_t claimed_at_ = 0;
  int64_t order_at_ = 0;
};

Result<Plan> PlanBackward(const Variant& call, const DeviceInfo& device,
                          const PlanOptions& options) {
  Launcher launcher(call);
  KS_RETURN_IF_ERROR(launcher.Plan(device));
  if (launcher.workspace_bytes() > options.workspace_limit) {
    return Decline("its sums of dq need ", launcher.workspace_bytes(), " bytes of workspace");
  }
  return Plan{.workspace_bytes = launcher.workspace_bytes(),
              .estimated_seconds = launcher.EstimateTime(device),
              .launch = launcher};
}

const bool kVariantsRegistered = std::ranges::all_of(Variants(), [](const VariantOp& op) {
  constexpr const char* kDoc =
      "One warp-specialised pass on Hopper's tensor cores, for f16 and bf16 heads up to 128. The "
      "last bits of dq may differ between runs.";
  return !op.backward || !op.on_hopper ||
         gpu::RegisterSm90Kernel(op.name, kDoc, op.On(PlanBackward));
});

}  // namespace
}  // namespace kernelserve::attention::fmha::backward
