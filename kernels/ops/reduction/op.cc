#include "kernels/ops/reduction/op.h"

#include <limits>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/out_dtype.h"
#include "kernels/ops/reduction/jobs.h"

namespace kernelserve::reduction {
namespace {

Inferred Giving(const Problem& problem, std::vector<TensorSpec> outputs) {
  return {.outputs = std::move(outputs),
          .flops = static_cast<double>(problem.input(kX).elements())};
}

Shape Without(Shape shape, std::pair<int, int> axes) {
  shape.erase(shape.begin() + axes.first, shape.begin() + axes.second);
  return shape;
}

Result<Inferred> InferReduced(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  KS_ASSIGN_OR_RETURN(const auto axes, AxesOf(problem));
  if (problem.op->name == "max" && AxisView::Of(x.shape, axes.first, axes.second).length == 0) {
    return BadInput(problem, kX, "at least one element to take the maximum of");
  }
  Shape shape = Without(x.shape, axes);
  if (problem.GetBool("keepdim"))
    shape.insert(shape.begin() + axes.first, axes.second - axes.first, 1);
  return Giving(problem, {{problem.GetDType("out_dtype", x.dtype), shape}});
}

Result<Inferred> InferSoftmax(const Problem& problem) {
  KS_RETURN_IF_ERROR(AxesOf(problem).status());
  const TensorSpec& x = problem.input(kX);
  return Giving(problem, {{problem.GetDType("out_dtype", x.dtype), x.shape}});
}

Result<Inferred> InferNorm(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  const bool batch = problem.op->name == "batch_norm";
  KS_ASSIGN_OR_RETURN(const auto axes, AxesOf(problem));
  const Shape along(x.shape.begin() + axes.first, x.shape.begin() + axes.second);
  for (int input = kWeight; input < std::ssize(problem.inputs); ++input) {
    KS_RETURN_IF_ERROR(ExpectShape(problem, input, along, batch ? "[C]" : "x's normalised axes"));
  }
  for (const char* attr : {"eps", "momentum"}) {
    const double value = problem.has_attr(attr) ? problem.GetFloat(attr) : 0;
    if (value < 0 || value > std::numeric_limits<float>::max()) {
      return InvalidArgument("attribute '", attr, "' is ", value,
                             "; expected a finite f32, 0 or more");
    }
  }
  const TensorSpec statistic = {DType::kF32, batch ? along : Without(x.shape, axes)};
  if (!batch) return Giving(problem, {x, statistic, statistic});

  const bool running = problem.has_input(kRunningMean);
  if (running != problem.has_input(kRunningVar) || (!running && !IsTraining(problem))) {
    return InvalidArgument(
        "input '", running ? "running_var" : "running_mean",
        "' is missing; expected both running statistics, or neither in training");
  }
  if (running && IsTraining(problem) && x.elements() > 0 && x.elements() == x.dim(1)) {
    return BadInput(problem, kX, "more than one value in each channel, to estimate running_var");
  }
  const auto renewed = [&](int input) {
    return running ? problem.input(input) : TensorSpec{DType::kF32, {0}};
  };
  return Giving(problem, {x, statistic, statistic, renewed(kRunningMean), renewed(kRunningVar)});
}

Result<Inferred> InferLoss(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  KS_ASSIGN_OR_RETURN(const auto axes, AxesOf(problem));
  Shape each = x.shape;
  if (problem.op->name == "mse_loss") {
    KS_RETURN_IF_ERROR(ExpectShape(problem, kTarget, each, "that of x"));
  } else {
    each = Without(x.shape, axes);
    KS_RETURN_IF_ERROR(ExpectShape(problem, kTarget, each, "that of logits without the classes"));
  }
  if (problem.GetString("reduction") != "none") each.clear();
  return Giving(problem, {{problem.GetDType("out_dtype", x.dtype), each}, x});
}

std::string DescribeBadClass(const Problem& problem, const ErrorWord& word) {
  return StrCat("input 'target' holds ", word.value, " at position ", word.position,
                "; expected one of the ", problem.input(kX).dim(AxesOf(problem)->first),
                " classes, from 0, or ignore_index (", problem.GetInt("ignore_index"), ")");
}

InputDef X(const char* doc = "Any shape.") { return {"x", FloatDTypes(), doc}; }
InputDef Optional(const char* name, const char* doc) { return {name, FloatDTypes(), doc, true}; }
AttrDef Eps(double usual) { return {"eps", AttrType::kFloat, usual, "Added under the root."}; }

bool RegisterReduced(const char* name, const char* doc) {
  return RegisterOp({
      .name = name,
      .doc = doc,
      .inputs = {X()},
      .outputs = {{"out", "The shape of x without the axis."}},
      .attrs = {{"axis", AttrType::kInt, std::nullopt, "By default, all of them."},
                {"keepdim", AttrType::kBool, false, "Keeps each reduced axis, with a size of 1."},
                OutDTypeAttr()},
      .infer = InferReduced,
  });
}

bool RegisterNorms() {
  const InputDef weight =
      Optional("weight", "Multiplies the result. Shaped like the normalised axes.");
  const AttrDef axis = {"axis", AttrType::kInt, std::nullopt,
                        "The first normalised axis. By default that of weight, or else the last."};
  const OutputDef out = {"out", "Like x."};
  const OutputDef mean = {"mean", "f32: each mean that was subtracted.", true};
  const OutputDef rstd = {"rstd", "f32: each 1 / sqrt(variance + eps).", true};
  RegisterOp({.name = "layer_norm",
              .doc = "(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes.",
              .inputs = {X(), weight, Optional("bias", "Added last. Shaped like weight.")},
              .outputs = {out, mean, rstd},
              .attrs = {Eps(1e-5), axis},
              .infer = InferNorm});
  RegisterOp({.name = "rms_norm",
              .doc = "x / sqrt(mean(x^2) + eps) * weight, over the last axes.",
              .inputs = {X(), weight},
              .outputs = {out},
              .attrs = {Eps(0x1p-23), axis},
              .infer = InferNorm});
  return RegisterOp(
      {.name = "batch_norm",
       .doc = "(x - mean) / sqrt(variance + eps) * weight + bias, for each channel.",
       .inputs = {X("[N,C,...]"), Optional("weight", "[C]"), Optional("bias", "[C]"),
                  Optional("running_mean", "[C]"), Optional("running_var", "[C]")},
       .outputs = {out,
                   mean,
                   rstd,
                   {"new_running_mean", "running_mean after this batch; empty without it.", true},
                   {"new_running_var", "Likewise, from the unbiased variance.", true}},
       .attrs = {Eps(1e-5),
                 {"training", AttrType::kBool, std::nullopt,
                  "Uses the batch's statistics. By default only without running ones."},
                 {"momentum", AttrType::kFloat, 0.1, "The batch's share of the new ones."}},
       .infer = InferNorm});
}

bool RegisterLoss(OpDef op) {
  op.outputs = {{"out", "A scalar, or with reduction=none the shape of target."},
                {"grad", "The gradient of out, or of its sum, by the first input.", true}};
  op.attrs.insert(
      op.attrs.begin(),
      {{"reduction", AttrType::kString, "mean", "Over the losses.", {"mean", "sum", "none"}},
       OutDTypeAttr()});
  op.infer = InferLoss;
  return RegisterOp(std::move(op));
}

bool RegisterAll() {
  RegisterReduced("sum", "The sum of x along an axis.");
  RegisterReduced("mean", "The mean of x along an axis.");
  RegisterReduced("max", "The largest value of x along an axis.");
  RegisterOp(
      {.name = "softmax",
       .doc = "exp(x) over its sum along an axis.",
       .inputs = {X()},
       .outputs = {{"out", "Shaped like x."}},
       .attrs = {{"axis", AttrType::kInt, int64_t{-1}, "A negative axis counts from the end."},
                 OutDTypeAttr()},
       .infer = InferSoftmax});
  RegisterNorms();
  RegisterLoss({.name = "mse_loss",
                .doc = "(x - target)^2.",
                .inputs = {X(), {"target", FloatDTypes(), "Shaped like x."}}});
  return RegisterLoss({.name = "cross_entropy",
                       .doc = "-log softmax(logits) at each target class.",
                       .inputs = {{"logits", FloatDTypes(), "[N,C], [N,C,...] or [C]."},
                                  {"target", IndexDTypes(), "The shape of logits without C."}},
                       .attrs = {{"ignore_index", AttrType::kInt, int64_t{-100},
                                  "A target that has no loss, and does not count in the mean."}},
                       .describe_error = DescribeBadClass});
}

const bool kRegistered = RegisterAll();

}  // namespace

Result<std::pair<int, int>> AxesOf(const Problem& problem) {
  const std::string& op = problem.op->name;
  const int rank = problem.input(kX).rank();
  if (op == "batch_norm" && rank < 2) return BadInput(problem, kX, "[N,C,...]");
  if (op == "cross_entropy" && rank == 0) return BadInput(problem, kX, "[N,C], [N,C,...] or [C]");
  if (op == "batch_norm" || op == "cross_entropy")
    return rank == 1 ? std::pair(0, 1) : std::pair(1, 2);
  const bool to_end = op.ends_with("_norm");
  // As in PyTorch, a scalar has an axis 0 or -1.
  if (problem.has_attr("axis") &&
      (rank > 0 || problem.GetInt("axis") > 0 || problem.GetInt("axis") < -1)) {
    KS_ASSIGN_OR_RETURN(const int axis, AxisOf(problem, "axis"));
    return std::pair(axis, to_end ? rank : axis + 1);
  }
  if (!to_end) return std::pair(0, rank);
  const int axes = problem.has_input(kWeight) ? problem.input(kWeight).rank() : 1;
  return std::pair(std::max(rank - std::max(axes, 1), 0), rank);
}

bool IsTraining(const Problem& problem) {
  return problem.has_attr("training") ? problem.GetBool("training")
                                      : !problem.has_input(kRunningMean);
}

Jobs JobsOf(const Problem& problem) { return JobPlanner(problem).Plan(); }

Job Bind(Job job, const LaunchArgs& args) {
  for (Array* array : {&job.x, &job.subtracted, &job.counted_divisor, &job.weight, &job.bias,
                       &job.running_mean, &job.running_var, &job.target, &job.reduced, &job.counted,
                       &job.mean, &job.rstd, &job.new_running_mean, &job.new_running_var,
                       &job.shifts, &job.scales, &job.offsets, &job.mapped}) {
    if (array->place == Array::Place::kInput) array->data = args.inputs[array->at];
    if (array->place == Array::Place::kOutput) array->data = args.outputs[array->at];
    if (array->place == Array::Place::kWorkspace) array->data = args.workspace_at<void>(array->at);
  }
  return job;
}

}  // namespace kernelserve::reduction
