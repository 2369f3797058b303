#include "kernels/lib/backward/schema.h"

#include <utility>

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"

namespace kernelserve::backward {

OpDef BackwardOf(OpDef forward, std::vector<OutputDef> outputs, decltype(OpDef::infer) infer) {
  OpDef op = std::move(forward);
  op.doc = "The gradients of " + op.name + "'s inputs, given that of its output.";
  op.name += "_backward";
  op.inputs.push_back({"d_out", FloatDTypes(), "The gradient of out, in its shape."});
  op.outputs = std::move(outputs);
  op.infer = std::move(infer);
  op.rows.reset();  // The gradient of a weight is a sum over the rows.
  return op;
}

namespace {

OpDef SublayerBackwardOf(const OpDef& forward) {
  const int z = forward.InputIndex("z");
  std::vector<OutputDef> outputs = {
      {"dx", "Like x."},
      {"d_weights",
       "f32: the gradient of each weight and bias that was given, flattened, in the inputs' "
       "order."}};
  if (z >= 0) outputs.push_back({"dz", "Like z."});
  const auto infer = [z, check = forward.infer](const Problem& problem) -> Result<Inferred> {
    KS_ASSIGN_OR_RETURN(Inferred inferred, check(problem));
    const TensorSpec& x = problem.input(0);
    KS_RETURN_IF_ERROR(ExpectShape(problem, DOutOf(problem), x.shape, "that of x"));
    inferred.outputs = {x, {DType::kF32, {GradientOffset(problem, DOutOf(problem))}}};
    if (z >= 0) inferred.outputs.push_back(problem.input(z));
    inferred.flops *= 3;  // Each product again, and one for each of its factors.
    return inferred;
  };
  return BackwardOf(forward, std::move(outputs), infer);
}

}  // namespace

bool RegisterSublayer(const OpDef& forward) {
  return RegisterOp(forward) && RegisterOp(SublayerBackwardOf(forward));
}

bool RegisterDroppedSublayer(const OpDef& forward) {
  OpDef op = SublayerBackwardOf(forward);
  op.inputs.push_back({"dropout", FloatDTypes(),
                       "Broadcasts to x. It multiplied the update, before any residual was added.",
                       true});
  op.infer = [infer = op.infer](const Problem& problem) -> Result<Inferred> {
    KS_ASSIGN_OR_RETURN(Inferred inferred, infer(problem));
    KS_RETURN_IF_ERROR(
        ExpectBroadcastsTo(problem, DOutOf(problem) + 1, problem.input(0).shape, "that of x"));
    return inferred;
  };
  return RegisterOp(forward) && RegisterOp(op);
}

int64_t GradientOffset(const Problem& problem, int input) {
  int64_t offset = 0;
  for (int i = 0; i < input; ++i) {
    const std::string& name = problem.op->inputs[i].name;
    if (problem.has_input(i) && (name.ends_with(".weight") || name.ends_with(".bias"))) {
      offset += problem.input(i).elements();
    }
  }
  return offset;
}

}  // namespace kernelserve::backward
