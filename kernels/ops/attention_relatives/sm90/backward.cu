// Plans the Hopper backward passes of attention and of HSTU.
#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "kernels/core/registry.h"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/ops/attention_relatives/sm90/backward.h"
#include "kernels/ops/attention_relatives/sm90/planning.h"

namespace kernelserve::relatives::backward {
namespace {

Result<Variant> ChooseVariant(const attention::Params& p) {
  if (p.mask.present || p.kv_index.present) return Decline("it takes no mask and no kv_index");
  if (std::abs(p.scale) < 0x1p-24F || std::abs(p.scale) > 0x1p24F) {
    return Decline("it needs a scale between 2^-24 and 2^24 in size");
  }
  // Capped scores are never shifted by their maximum, so the cap must keep the lse accurate.
  if (p.softcap != 0 && (p.softcap < 0x1p-24F || p.softcap > 1024)) {
    return Decline("it needs a softcap between 2^-24 and 1024");
  }
  for (const Variant& variant : Variants(p.dtype)) {
    const auto fits = [&](int dim) { return dim % 8 == 0 && dim <= variant.shape.channels; };
    if (fits(p.head_dim) && fits(p.value_dim)) return variant;
  }
  return Decline("it takes head sizes that are multiples of 8, up to 128");
}

// The call with every stored key as a query, and the queries as its keys.
attention::Params KeysAsQueries(const attention::Params& p) {
  attention::Params swapped;
  swapped.batch = swapped.kv_batch = p.batch;
  swapped.q_tokens = swapped.max_queries = p.kv_tokens;
  swapped.cu_seqlens_q = p.cu_seqlens_k;
  swapped.kv_tokens = p.q_tokens;
  swapped.max_keys = p.max_queries;
  swapped.cu_seqlens_k = p.cu_seqlens_q;
  return swapped;
}

Status MakeTokenMaps(const Shape& shape, Args& args) {
  const attention::Params& p = args.p;
  const auto of_queries = [&](const void* data, int dim, const attention::Strides& strides) {
    return prefill::MakeTokenMap(data, p.dtype, {dim, p.q_tokens, p.q_heads, p.batch, strides},
                                 shape.queries);
  };
  const auto of_keys = [&](const void* data, int dim, const attention::Strides& strides) {
    return prefill::MakeTokenMap(data, p.dtype, {dim, p.kv_tokens, p.kv_heads, p.batch, strides},
                                 kTileKeys);
  };
  KS_ASSIGN_OR_RETURN(args.q, of_queries(p.q, p.head_dim, p.q_strides));
  KS_ASSIGN_OR_RETURN(args.d_out, of_queries(args.d_out_data, p.value_dim, p.out_strides));
  KS_ASSIGN_OR_RETURN(args.k, of_keys(p.k, p.head_dim, p.k_strides));
  KS_ASSIGN_OR_RETURN(args.v, of_keys(p.v, p.value_dim, p.v_strides));
  return {};
}

// Everything about the launches but their pointers.
class Passes {
 public:
  explicit Passes(const Problem& problem) : call_(problem) {}

  Status Plan(const Problem& as_attention, const DeviceInfo& device) {
    const Params& p = call_.params();
    KS_RETURN_IF_ERROR(prefill::CheckSizes(as_attention, p.base));
    KS_ASSIGN_OR_RETURN(variant_, ChooseVariant(p.base));
    args_.pointwise = PointwiseOf(p);
    args_.late_gain = p.softmax_heads == 0 ? std::exchange(args_.pointwise.gain, 1.0F) : 1;
    args_.softmax_heads = static_cast<int>(p.softmax_heads);
    const bool capped = p.base.softcap != 0;
    args_.scale_over_cap = capped ? p.base.scale / p.base.softcap : 0;
    // Far below any lse, yet finite where it is multiplied by 0: a tanh is squared first.
    args_.hidden = capped ? -0x1p63F : -0x1p100F / p.base.scale;
    KS_RETURN_IF_ERROR(PlanTasks(device));
    if (p.softmax_heads > 0 && !call_.has_given_out()) {
      KS_ASSIGN_OR_RETURN(forward_, PlanSoftmaxHeads(as_attention, p, device));
      workspace_.Add(forward_->workspace_bytes());
      out_at_ = workspace_.Add(as_attention.output(attention::kOut).bytes());
      lse_at_ = workspace_.Add(as_attention.output(attention::kLse).bytes());
    }
    const int64_t slots = args_.query_tiles * p.base.q_heads;
    sums_at_ = workspace_.Add(slots * variant_.shape.sums() * sizeof(float));
    statistics_at_ = workspace_.Add(slots * variant_.shape.statistics() * sizeof(float));
    claimed_at_ = workspace_.Add(sizeof(int));
    if (p.base.has_indices()) {
      order_at_ = workspace_.Add((p.base.batch + 1) * sizeof(prefill::OrderEntry));
    }
    return {};
  }

  int64_t workspace_bytes() const { return workspace_.bytes(); }

  // A step costs the same however few queries, keys and channels it has.
  double EstimateTime(const Problem& as_attention, const DeviceInfo& device) const {
    constexpr double kShareOfF32Peak = 3;
    const attention::Params& p = call_.params().base;
    const Shape& shape = variant_.shape;
    const double queries = std::min<double>(CeilDiv(p.total_queries(), p.batch), shape.queries);
    const double used = queries / shape.queries * std::min<double>(p.max_keys, kTileKeys) /
                        kTileKeys * (p.head_dim + p.value_dim) / (2 * shape.channels) *
                        grid_.blocks / device.processors;
    const Cost forward = attention::WorstCaseCost(as_attention);
    const Cost cost = {2.5 * forward.flops, 2 * forward.bytes + 3.0 * workspace_bytes()};
    return EstimateSeconds(cost, device, kShareOfF32Peak * used) +
           (forward_ ? forward_->EstimateTime(as_attention, device) : 0);
  }

  Status operator()(const LaunchArgs& launch) const {
    const Params p = call_.Bind(launch);
    Args args = Bind(p, launch);
    if (forward_) {
      LaunchArgs forward = call_.AttentionArgs(launch);
      forward.outputs[attention::kOut] = args.p.out;
      forward.outputs[attention::kLse] = args.p.lse;
      KS_RETURN_IF_ERROR((*forward_)(forward, p.num_targets));
    }
    KS_RETURN_IF_ERROR(MakeTokenMaps(variant_.shape, args));
    if (args.schedule.order != nullptr) {
      KS_RETURN_IF_ERROR(prefill::LaunchOrdering(args.p, call_.ResultsOf(launch), args.keys,
                                                 args.schedule, kTileKeys, launch.stream));
    }
    KS_RETURN_IF_ERROR(LaunchPreparing(args, variant_.shape, launch.stream));
    KS_RETURN_IF_ERROR(gpu::Launch(variant_.kernel, grid_, launch.stream, args));
    KS_RETURN_IF_ERROR(LaunchRounding(args, variant_.shape, launch.stream));
    return LaunchTargetCheck(p, launch.stream);
  }

 private:
  Status PlanTasks(const DeviceInfo& device) {
    const Params& call = call_.params();
    const attention::Params& p = call.base;
    const int64_t key_tiles = attention::QueryTiling{kTileKeys}.Count(KeysAsQueries(p));
    const int64_t query_tiles = attention::QueryTiling{variant_.shape.queries}.Count(p);
    if (std::max(key_tiles * p.kv_heads, query_tiles * p.q_heads) > prefill::kMaxCount) {
      return Decline("it takes at most 2^30 tiles of queries and of keys");
    }
    const bool even = !call.hstu_rule && p.window_left == attention::kUnbounded &&
                      p.window_right == attention::kUnbounded;
    args_.query_tiles = static_cast<int>(query_tiles);
    args_.schedule = {.streams = static_cast<int>(p.kv_heads),
                      .tiles = static_cast<int>(key_tiles),
                      .section_tasks = even ? 1 : 2 * device.processors};
    grid_ = {.blocks = std::min<int64_t>(key_tiles * p.kv_heads, device.processors),
             .threads = kThreads,
             .shared_bytes = variant_.shared_bytes,
             .pdl = true};
    return {};
  }

  Args Bind(const Params& p, const LaunchArgs& launch) const {
    Args args = args_;
    args.p = p.base;
    args.p.out = forward_ ? launch.workspace_at<void>(out_at_) : const_cast<void*>(p.given_out);
    args.p.lse = forward_ ? launch.workspace_at<float>(lse_at_) : const_cast<float*>(p.given_lse);
    args.keys = KeysAsQueries(p.base);
    args.num_targets = p.num_targets;
    args.schedule.claimed = launch.workspace_at<int>(claimed_at_);
    if (p.base.has_indices()) {
      args.schedule.order = launch.workspace_at<prefill::OrderEntry>(order_at_);
    }
    args.sums = launch.workspace_at<float>(sums_at_);
    args.statistics = launch.workspace_at<float>(statistics_at_);
    args.d_out_data = p.d_out;
    args.dq = call_.ResultOf(Sweep::kQueryGradient, launch);
    args.dk = call_.ResultOf(Sweep::kKeyGradient, launch);
    args.dv = call_.ResultOf(Sweep::kValueGradient, launch);
    return args;
  }

  Schedule call_;
  Variant variant_ = {};
  Args args_ = {};
  gpu::Grid grid_;
  // Gives `out` and `lse` where the call has softmax heads but not those inputs. Its workspace
  // comes first.
  std::optional<prefill::Launcher> forward_;
  BufferLayout workspace_;
  int64_t out_at_ = 0;
  int64_t lse_at_ = 0;
  int64_t sums_at_ = 0;
  int64_t statistics_at_ = 0;
  int64_t claimed_at_ = 0;
  int64_t order_at_ = 0;
};

Result<Plan> PlanBackward(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(const Problem as_attention, AsAttention(problem));
  Passes passes(problem);
  KS_RETURN_IF_ERROR(passes.Plan(as_attention, device));
  if (passes.workspace_bytes() > options.workspace_limit) {
    return Decline("its sums of dq need ", passes.workspace_bytes(), " bytes of workspace");
  }
  return Plan{.workspace_bytes = passes.workspace_bytes(),
              .estimated_seconds = passes.EstimateTime(as_attention, device),
              .launch = passes};
}

bool RegisterBackward(const std::string& op) {
  return RegisterKernel({
      .op = op,
      .name = op + ".sm90",
      .doc = "One warp-specialised pass on Hopper's tensor cores, for f16 and bf16 heads up to "
             "128. The last bits of dq may differ between runs.",
      .backend = gpu::kBackend,
      .arch = sm90::kArch,
      .priority = kTunedPriority,
      .plan = PlanBackward,
  });
}

const bool kBackwardRegistered = RegisterBackward("attention_backward") &&
                                 RegisterBackward("hstu_attn_backward") &&
                                 RegisterBackward("hstu_cross_attn_backward");

}  // namespace
}  // namespace kernelserve::relatives::backward
