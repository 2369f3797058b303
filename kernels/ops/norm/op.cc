#include "kernels/ops/norm/op.h"

#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/eps.h"
#include "kernels/lib/inner_call.h"
#include "kernels/ops/norm/weight_axes.h"

namespace kernelserve::reduction::norm {
namespace {

Kind KindOf(const Problem& problem) {
  if (problem.op->name != "batch_norm")
    return problem.op->name == "rms_norm" ? Kind::kRms : Kind::kLayer;
  const bool training =
      problem.has_attr("training") ? problem.GetBool("training") : !problem.has_input(kRunningMean);
  return training ? Kind::kBatchTraining : Kind::kBatchInference;
}

Status CheckRunningStatistics(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  const bool running = problem.has_input(kRunningMean);
  const bool training = KindOf(problem) == Kind::kBatchTraining;
  if (running != problem.has_input(kRunningVar) || (!running && !training)) {
    return InvalidArgument(
        "input '", running ? "running_var" : "running_mean",
        "' is missing; expected both running statistics, or neither in training");
  }
  if (running && training && x.elements() > 0 && x.elements() == x.dim(1)) {
    return BadInput(problem, kX, "more than one value in each channel, to estimate running_var");
  }
  return {};
}

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  const bool batch = problem.op->name == "batch_norm";
  KS_ASSIGN_OR_RETURN(const Axes axes, WeightAxes(problem));
  const Shape along(x.shape.begin() + axes.first, x.shape.begin() + axes.end);
  const int residual = problem.op->InputIndex("residual");
  for (int input = kWeight; input < (batch ? std::ssize(problem.inputs) : residual); ++input) {
    KS_RETURN_IF_ERROR(ExpectShape(problem, input, along, batch ? "[C]" : "x's normalised axes"));
  }
  for (const char* attr : {"eps", "momentum"}) {
    KS_RETURN_IF_ERROR(ExpectNonNegativeF32(problem, attr));
  }
  const TensorSpec statistic = {DType::kF32, batch ? along : axes.RemovedFrom(x.shape)};
  Inferred inferred = {.outputs = {x, statistic, statistic},
                       .flops = static_cast<double>(x.elements())};
  if (!batch) {
    KS_RETURN_IF_ERROR(ExpectSameDType(problem, residual, kX));
    KS_RETURN_IF_ERROR(ExpectShape(problem, residual, x.shape, "that of x"));
    inferred.outputs.resize(problem.op->OutputIndex("sum"));
    inferred.outputs.push_back(problem.inputs[residual].value_or(TensorSpec{x.dtype, {0}}));
    return inferred;
  }
  KS_RETURN_IF_ERROR(CheckRunningStatistics(problem));
  for (const int running : {kRunningMean, kRunningVar}) {
    inferred.outputs.push_back(problem.inputs[running].value_or(TensorSpec{DType::kF32, {0}}));
  }
  return inferred;
}

InputDef Optional(const char* name, const char* doc) { return {name, FloatDTypes(), doc, true}; }

bool RegisterAll() {
  const InputDef x = {"x", FloatDTypes(), "Any shape."};
  const InputDef weight =
      Optional("weight", "Multiplies the result. Shaped like the normalised axes.");
  const InputDef residual = Optional("residual", "Like x, to which it is added first.");
  const OutputDef out = {"out", "Like x."};
  const OutputDef mean = {"mean", "f32: each mean that was subtracted.", true};
  const OutputDef rstd = {"rstd", "f32: each 1 / sqrt(variance + eps).", true};
  const OutputDef sum = {"sum", "x + residual; empty without a residual.", true};
  const auto spares_first_axis = [](const Problem& problem) {
    const Result<Axes> axes = WeightAxes(problem);
    return axes.ok() && axes->first > 0;
  };
  const RowRule rows = {{"x", "residual"}, spares_first_axis, "an axis before the normalised"};
  RegisterOp({.name = "layer_norm",
              .doc = "(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes.",
              .inputs = {x, weight, Optional("bias", "Added last. Shaped like weight."), residual},
              .outputs = {out, mean, rstd, sum},
              .attrs = {EpsAttr(kLayerNormEps), AxisAttr()},
              .infer = Infer,
              .rows = rows});
  RegisterOp({.name = "rms_norm",
              .doc = "x / sqrt(mean(x^2) + eps) * weight, over the last axes.",
              .inputs = {x, weight, residual},
              .outputs = {out, sum},
              .attrs = {EpsAttr(kRmsNormEps), AxisAttr()},
              .infer = Infer,
              .rows = rows});
  return RegisterOp(
      {.name = "batch_norm",
       .doc = "(x - mean) / sqrt(variance + eps) * weight + bias, for each channel.",
       .inputs = {{"x", FloatDTypes(), "[N,C,...]"},
                  Optional("weight", "[C]"),
                  Optional("bias", "[C]"),
                  Optional("running_mean", "[C]"),
                  Optional("running_var", "[C]")},
       .outputs = {out,
                   mean,
                   rstd,
                   {"new_running_mean", "running_mean after this batch; empty without it.", true},
                   {"new_running_var", "Likewise, from the unbiased variance.", true}},
       .attrs = {EpsAttr(1e-5),
                 {"training", AttrType::kBool, std::nullopt,
                  "Uses the batch's statistics. By default only without running ones."},
                 {"momentum", AttrType::kFloat, 0.1, "The batch's share of the new ones."}},
       .infer = Infer});
}

const bool kRegistered = RegisterAll();

}  // namespace

Result<Axes> WeightAxes(const Problem& problem) {
  const int rank = problem.input(kX).rank();
  if (problem.op->name == "batch_norm") {
    if (rank < 2) return BadInput(problem, kX, "[N,C,...]");
    return Axes{1, 2};
  }
  if (problem.has_attr("axis")) {
    KS_ASSIGN_OR_RETURN(const Axes axis, ReducedAxes(problem));
    return Axes{axis.first, rank};
  }
  const int count = problem.has_input(kWeight) ? problem.input(kWeight).rank() : 1;
  return Axes{std::max(rank - std::max(count, 1), 0), rank};
}

Norm::Norm(const Problem& problem) : kind_(KindOf(problem)), operands_(problem) {
  const TensorSpec& x = problem.input(kX);
  params_.shape = ReduceShape::Of(x.shape, *WeightAxes(problem));
  params_.eps = static_cast<float>(problem.GetFloat("eps"));
  for (int input = kWeight; input <= (kind_ == Kind::kRms ? kWeight : kBias); ++input) {
    const DType dtype = problem.inputs[input].value_or(x).dtype;
    has_typed_affine_ &= dtype == x.dtype || dtype == DType::kF32;
  }
  if (!per_channel()) {
    const int residual = problem.op->InputIndex("residual");
    if (problem.has_input(residual)) residual_ = residual;
    sum_ = problem.op->OutputIndex("sum");
    return;
  }
  const auto [images, channels, values, unused] = params_.shape;
  params_.shape = values == 1 ? ReduceShape{1, images, channels}
                              : ReduceShape{images * channels, values, 1, channels};
  params_.momentum = static_cast<float>(problem.GetFloat("momentum"));
}

Params Norm::Bind(const LaunchArgs& args) const {
  Params params = params_;
  params.x = operands_.input(args, kX);
  params.out = operands_.output(args, kOut);
  (per_channel() ? params.channel_weight : params.weight) = operands_.input(args, kWeight);
  if (has_residual()) {
    params.residual = operands_.input(args, residual_);
    params.sum = operands_.output(args, sum_);
  }
  if (kind_ == Kind::kRms) return params;
  params.mean = static_cast<float*>(args.outputs[kMean]);
  params.rstd = static_cast<float*>(args.outputs[kRstd]);
  (per_channel() ? params.channel_bias : params.bias) = operands_.input(args, kBias);
  if (!per_channel() || args.inputs[kRunningMean] == nullptr) return params;
  params.running_mean = operands_.input(args, kRunningMean);
  params.running_var = operands_.input(args, kRunningVar);
  params.new_running_mean = operands_.output(args, kNewRunningMean);
  params.new_running_var = operands_.output(args, kNewRunningVar);
  return params;
}

Result<Plan> Norm::AddResidualFirst(Plan plan, const Problem& problem,
                                    const DeviceInfo& device) const {
  if (!has_residual()) return plan;
  const TensorSpec& x = problem.input(kX);
  KS_ASSIGN_OR_RETURN(const InnerCall add,
                      InnerCall::Make("add", {{"a", x}, {"b", x}}, {}, device, 0));
  const bool delivers_sum = problem.has_output(sum_);
  BufferLayout workspace;
  workspace.Add(std::max(plan.workspace_bytes, add.workspace_bytes()));
  const int64_t sum_at = workspace.Add(delivers_sum ? 0 : x.bytes());
  plan.workspace_bytes = workspace.bytes();
  plan.estimated_seconds += add.estimated_seconds();
  plan.launch = [=, residual = residual_, sum = sum_,
                 normalise = std::move(plan.launch)](const LaunchArgs& args) -> Status {
    LaunchArgs of_sum = args;
    of_sum.inputs[kX] = delivers_sum ? args.outputs[sum] : args.workspace_at<void>(sum_at);
    KS_RETURN_IF_ERROR(
        add.Launch(args, {args.inputs[kX], args.inputs[residual]}, of_sum.inputs[kX], 0));
    return normalise(of_sum);
  };
  return plan;
}

}  // namespace kernelserve::reduction::norm
