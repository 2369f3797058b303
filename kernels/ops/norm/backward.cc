// layer_norm_backward and rms_norm_backward.
#include "kernels/core/shape_checks.h"
#include "kernels/lib/backward/layers.h"
#include "kernels/lib/eps.h"
#include "kernels/ops/norm/op.h"
#include "kernels/ops/norm/weight_axes.h"

namespace kernelserve::reduction::norm {
namespace {

enum BackwardInput : uint8_t { kDOut = kWeight + 1, kDSum };
enum BackwardOutput : uint8_t { kDx, kDWeight, kDBias };

Result<Inferred> InferBackward(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  KS_ASSIGN_OR_RETURN(const Axes axes, WeightAxes(problem));
  const TensorSpec sums = {DType::kF32, {x.shape.begin() + axes.first, x.shape.end()}};
  KS_RETURN_IF_ERROR(ExpectShape(problem, kWeight, sums.shape, "x's normalised axes"));
  for (const int input : {kDOut, kDSum}) {
    KS_RETURN_IF_ERROR(ExpectShape(problem, input, x.shape, "that of x"));
  }
  KS_RETURN_IF_ERROR(ExpectNonNegativeF32(problem, "eps"));
  return Inferred{.outputs = {x, sums, sums}, .flops = 3 * static_cast<double>(x.elements())};
}

void Backward(backward::Sequence& s) {
  const Problem& problem = s.problem();
  const ReduceShape shape = ReduceShape::Of(problem.input(kX).shape, *WeightAxes(problem));
  const bool centered = std::ssize(problem.outputs) > kDBias;
  const auto rows = [&](const backward::Tensor& t) {
    return t.AsMatrix(shape.outer, shape.length);
  };
  const auto row = [&](const backward::Tensor& t) { return t.AsMatrix(1, shape.length); };
  const backward::NormBackward norm = {.x = rows(s.Input(kX)),
                                       .weight = row(s.Input(kWeight)),
                                       .d_out = rows(s.Input(kDOut)),
                                       .d_sum = rows(s.Input(kDSum)),
                                       .dx = rows(s.Output(kDx)),
                                       .d_weight = row(s.Output(kDWeight)),
                                       .d_bias = row(s.Output(centered ? kDBias : -1)),
                                       .eps = static_cast<float>(problem.GetFloat("eps")),
                                       .centered = centered};
  for (const backward::Tensor& sums : {norm.d_weight, norm.d_bias}) {
    if (shape.outer == 0 && sums.present()) s.Zero(sums);
  }
  RunNormBackward(s, norm, /*accumulate=*/false);
}

bool RegisterBackward(const std::string& forward, double eps, bool has_bias) {
  OpDef op = {
      .name = forward + "_backward",
      .doc = "The gradients of " + forward + "'s inputs, given that of its output.",
      .inputs = {{"x", FloatDTypes(), "The forward call's x, or its sum if it had a residual."},
                 {"weight", FloatDTypes(), "Shaped like the normalised axes.", true},
                 {"d_out", FloatDTypes(), "The gradient of out, in its shape."},
                 {"d_sum", FloatDTypes(), "The gradient of sum, which is added to dx.", true}},
      .outputs = {{"dx", "Like x."}, {"d_weight", "f32, shaped like the normalised axes.", true}},
      .attrs = {EpsAttr(eps), AxisAttr()},
      .infer = InferBackward};
  if (has_bias) op.outputs.push_back({"d_bias", "Like d_weight.", true});
  return backward::RegisterSequence(
             {op.name, "One pass, with partial sums for the weight and the bias.", Backward}) &&
         RegisterOp(op);
}

const bool kRegistered = RegisterBackward("layer_norm", kLayerNormEps, true) &&
                         RegisterBackward("rms_norm", kRmsNormEps, false);

}  // namespace
}  // namespace kernelserve::reduction::norm
