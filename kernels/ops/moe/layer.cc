#include "kernels/ops/moe/layer.h"

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/ops/gemm/op.h"

namespace kernelserve::moe {

Workspace::Workspace(const Params& params, Parts parts)
    : experts_(layout_.Add(params.pairs() * int64_t{sizeof(int32_t)})),
      sizes_(layout_.Add(params.experts * int64_t{sizeof(int64_t)})),
      rows_(layout_.Add(params.pairs() * int64_t{sizeof(int64_t)})),
      hidden_(layout_.Add(params.pairs() * params.hidden * SizeOf(params.dtype))),
      gate_up_(layout_.Add(parts == kAll ? params.pairs() * 2 * params.inner * SizeOf(params.dtype)
                                         : 0)),
      activations_(layout_.Add(params.pairs() * params.inner * SizeOf(params.dtype))) {}

Buffers Workspace::Bind(const LaunchArgs& args) const {
  return {.x = args.inputs[kX],
          .ids = args.inputs[kIds],
          .weights = args.inputs[kWeights],
          .out = args.outputs[0],
          .error = args.error,
          .experts = args.workspace_at<int32_t>(experts_),
          .sizes = args.workspace_at<int64_t>(sizes_),
          .rows = args.workspace_at<int64_t>(rows_),
          .hidden = args.workspace_at<void>(hidden_),
          .gate_up = args.workspace_at<void>(gate_up_),
          .activations = args.workspace_at<void>(activations_)};
}

Status Projection::Launch(const LaunchArgs& args, void* rows, int64_t* sizes, void* out,
                          int64_t workspace_at) const {
  void* const w = args.inputs[weights];
  void* const scales = args.inputs[scale];
  std::array<void*, kMaxInputs> inputs = {rows, w};
  if (call.kernel().op == "gemm") {
    inputs[gemm::kBScale] = scales;
  } else if (call.kernel().op == "grouped_gemm") {
    inputs = {rows, w, sizes, scales};
  } else {
    inputs = {rows, nullptr, w, scales, sizes};
  }
  return call.Launch(args, inputs, out, workspace_at);
}

Result<Projection> PlanProjection(const Problem& problem, int weights, int scale,
                                  const DeviceInfo& device, int64_t workspace_limit) {
  const Params params = ParamsOf(problem);
  const bool shared = weights >= kSharedGateUp;
  const TensorSpec x = {params.dtype,
                        {shared ? params.tokens : params.pairs(), DepthOf(problem, weights)}};
  std::string op = shared ? "gemm" : "grouped_gemm";
  NamedSpecs inputs;
  Attrs attrs;
  if (shared) {
    inputs = {{"a", x}, {"b", problem.input(weights)}};
    attrs["trans_b"] = true;
  } else {
    inputs = {
        {"x", x}, {"w", problem.input(weights)}, {"split_sizes", {DType::kI64, {params.experts}}}};
  }
  if (problem.has_input(scale)) inputs[shared ? "b_scale" : "w_scale"] = problem.input(scale);
  if (quantized::HasFp8(problem, scale)) attrs["precision"] = problem.GetString("precision");
  if (IsMxfp8(problem, weights, scale)) {
    op = "grouped_gemm_mxfp8";
    attrs["sf_layout"] = problem.GetString("sf_layout");
  }
  KS_ASSIGN_OR_RETURN(InnerCall call, InnerCall::Make(op, inputs, attrs, device, workspace_limit));
  return Projection{std::move(call), weights, scale};
}

Result<Plan> PlanLayer(const Problem& problem, const Steps& steps, const DeviceInfo& device,
                       const PlanOptions& options) {
  const Params params = ParamsOf(problem);
  const Activation activation = ActivationOf(problem);
  const Workspace workspace(params);
  const bool has_shared = problem.has_input(kSharedDown);
  const int64_t shared_inner = has_shared ? DepthOf(problem, kSharedDown) : 0;
  const int64_t shared_column = has_shared ? params.tokens * SizeOf(params.dtype) : 0;
  BufferLayout layout;
  layout.Add(workspace.bytes());
  // First the shared expert's projections, and later its results.
  const int64_t shared_at = layout.Add(shared_column * std::max(2 * shared_inner, params.hidden));
  const int64_t shared_activations_at = layout.Add(shared_column * shared_inner);
  const int64_t inner_at = layout.bytes();

  const Cost moves = {.bytes = 3 * static_cast<double>(inner_at + problem.output(0).bytes())};
  Plan plan = {.estimated_seconds = EstimateSeconds(moves, device, 1) + steps.extra_seconds};
  std::vector<Projection> gemms;
  for (const auto& [weights, scale] : std::span(kMatrices).first(has_shared ? 4 : 2)) {
    KS_ASSIGN_OR_RETURN(Projection gemm, PlanProjection(problem, weights, scale, device,
                                                        options.workspace_limit - inner_at));
    plan.workspace_bytes = std::max(plan.workspace_bytes, inner_at + gemm.call.workspace_bytes());
    plan.estimated_seconds += gemm.call.estimated_seconds();
    gemms.push_back(std::move(gemm));
  }
  const std::string& up_name = gemms[0].call.kernel().name;
  const std::string& down_name = gemms[1].call.kernel().name;
  plan.config = up_name == down_name ? up_name : StrCat(up_name, "+", down_name);
  plan.launch = [=](const LaunchArgs& args) -> Status {
    const auto expert = [&](int first, void* x, int64_t* sizes, const Gating& gating,
                            void* out) -> Status {
      KS_RETURN_IF_ERROR(gemms[first].Launch(args, x, sizes, gating.gate_up, inner_at));
      KS_RETURN_IF_ERROR(steps.activate(gating, args));
      return gemms[first + 1].Launch(args, gating.out, sizes, out, inner_at);
    };
    Buffers b = workspace.Bind(args);
    KS_RETURN_IF_ERROR(steps.scatter(params, b, args));
    KS_RETURN_IF_ERROR(expert(0, b.hidden, b.sizes,
                              {activation, params.dtype, params.pairs(), params.inner, b.gate_up,
                               b.activations, args.inputs[kGateUpBias], b.experts, b.rows},
                              b.hidden));
    if (has_shared) {
      void* const shared = args.workspace_at<void>(shared_at);
      KS_RETURN_IF_ERROR(expert(2, args.inputs[kX], nullptr,
                                {activation, params.dtype, params.tokens, shared_inner, shared,
                                 args.workspace_at<void>(shared_activations_at)},
                                shared));
      b.shared = shared;
    }
    b.down_bias = args.inputs[kDownBias];
    return steps.combine(params, b, args);
  };
  return plan;
}

}  // namespace kernelserve::moe
