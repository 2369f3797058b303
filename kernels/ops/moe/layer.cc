#include "kernels/ops/moe/layer.h"

#include <algorithm>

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
  if (call.kernel().op == "grouped_gemm") {
    return call.Launch(args, {rows, args.inputs[weights], sizes}, out, workspace_at);
  }
  return call.Launch(args, {rows, nullptr, args.inputs[weights], args.inputs[scale], sizes}, out,
                     workspace_at);
}

Result<Projection> PlanProjection(const Problem& problem, int weights, int scale,
                                  const DeviceInfo& device, int64_t workspace_limit) {
  const Params params = ParamsOf(problem);
  const TensorSpec& w = problem.input(weights);
  NamedSpecs inputs = {{"x", {params.dtype, {params.pairs(), w.dim(2)}}},
                       {"w", w},
                       {"split_sizes", {DType::kI64, {params.experts}}}};
  Attrs attrs;
  if (problem.has_input(scale)) {
    inputs["w_scale"] = problem.input(scale);
    attrs["sf_layout"] = problem.GetString("sf_layout");
  }
  const char* op = problem.has_input(scale) ? "grouped_gemm_mxfp8" : "grouped_gemm";
  KS_ASSIGN_OR_RETURN(InnerCall call, InnerCall::Make(op, inputs, attrs, device, workspace_limit));
  return Projection{std::move(call), weights, scale};
}

Result<Plan> PlanLayer(const Problem& problem, const Steps& steps, const DeviceInfo& device,
                       const PlanOptions& options) {
  const Params params = ParamsOf(problem);
  const Workspace workspace(params);
  const int64_t inner_at = workspace.bytes();
  const int64_t limit = options.workspace_limit - inner_at;
  KS_ASSIGN_OR_RETURN(const Projection up,
                      PlanProjection(problem, kGateUp, kGateUpScale, device, limit));
  KS_ASSIGN_OR_RETURN(const Projection down,
                      PlanProjection(problem, kDown, kDownScale, device, limit));
  const Cost moves = {.bytes = 3 * static_cast<double>(inner_at + problem.output(0).bytes())};
  const std::string& up_name = up.call.kernel().name;
  const std::string& down_name = down.call.kernel().name;
  return Plan{
      .config = up_name == down_name ? up_name : StrCat(up_name, "+", down_name),
      .workspace_bytes =
          inner_at + std::max(up.call.workspace_bytes(), down.call.workspace_bytes()),
      .estimated_seconds = up.call.estimated_seconds() + down.call.estimated_seconds() +
                           EstimateSeconds(moves, device, 1) + steps.extra_seconds,
      .launch = [=](const LaunchArgs& args) -> Status {
        const Buffers b = workspace.Bind(args);
        KS_RETURN_IF_ERROR(steps.scatter(params, b, args));
        KS_RETURN_IF_ERROR(up.Launch(args, b.hidden, b.sizes, b.gate_up, inner_at));
        KS_RETURN_IF_ERROR(steps.activate(params, b, args));
        KS_RETURN_IF_ERROR(down.Launch(args, b.activations, b.sizes, b.hidden, inner_at));
        return steps.combine(params, b, args);
      },
  };
}

}  // namespace kernelserve::moe
