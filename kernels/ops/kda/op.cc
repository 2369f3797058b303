#include "kernels/ops/kda/op.h"

#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/backward/schema.h"

namespace kernelserve::kda {
namespace {

Result<Inferred> Infer(const Problem& problem) {
  const TensorSpec& q = problem.input(kQ);
  for (const int input : {kK, kG})
    KS_RETURN_IF_ERROR(ExpectShape(problem, input, q.shape, "that of q"));
  if (q.rank() > 0 && q.dim(-1) > kMaxKeyDim) {
    return BadInput(problem, kQ, StrCat("a head size of at most ", kMaxKeyDim));
  }
  KS_ASSIGN_OR_RETURN(const Problem call, attention::AsAttention(problem));
  const attention::Params p = attention::ParamsOf(call);
  const TensorSpec state = {DType::kF32, {p.batch, p.q_heads, p.head_dim, p.value_dim}};
  KS_RETURN_IF_ERROR(ExpectShape(problem, kBeta, Shape(q.shape.begin(), q.shape.end() - 1),
                                 "that of q without D"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kInitialState, state.shape, "[B,H,D,Dv]"));
  // Each token reads the state twice and updates it once.
  return Inferred{.outputs = {call.output(attention::kOut), state},
                  .flops = 6 * static_cast<double>(q.elements()) * p.value_dim};
}

const OpDef kForward = {
    .name = "kda",
    .doc = "Kimi delta attention: a linear attention whose state decays channel by channel.",
    .inputs = {{"q", FloatDTypes(), "Queries [T,H,D] with cu_seqlens_q, or else [B,S,H,D]."},
               {"k", FloatDTypes(), "Keys, like q. Usually of unit length."},
               {"v", FloatDTypes(), "Values, like q but with a head size of Dv."},
               {"g", FloatDTypes(), "The logarithm of each channel's decay, shaped like q."},
               {"beta", FloatDTypes(), "The strength of each update: the shape of q without D."},
               {"cu_seqlens_q", IndexDTypes(), "[B+1]: where each packed sequence starts.", true},
               {"initial_state", FloatDTypes(), "[B,H,D,Dv]. By default, zeros.", true}},
    .outputs = {{"out", "Like v."}, {"final_state", "f32 [B,H,D,Dv], after each sequence's end."}},
    .attrs = {{"scale", AttrType::kFloat, 1.0, "Multiplies out."},
              {"max_seqlen_q", AttrType::kInt, std::nullopt,
               "A checked bound on the lengths in cu_seqlens_q, for planning."}},
    .infer = Infer,
    .describe_error = attention::DescribeSequenceError,
};

Result<Inferred> InferBackward(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const Inferred forward, Infer(problem));
  TensorSpec state = forward.outputs[kFinalState];
  KS_RETURN_IF_ERROR(ExpectSameDType(problem, kDOut, kV));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kDOut, problem.input(kV).shape, "that of v"));
  KS_RETURN_IF_ERROR(ExpectShape(problem, kDFinalState, state.shape, "[B,H,D,Dv]"));
  if (problem.has_input(kInitialState)) state = problem.input(kInitialState);
  return Inferred{.outputs = {problem.input(kQ), problem.input(kK), problem.input(kV),
                              problem.input(kG), problem.input(kBeta), state},
                  .flops = 3 * forward.flops};
}

OpDef Backward() {
  OpDef op = backward::BackwardOf(kForward,
                                  {{"dq", "Like q."},
                                   {"dk", "Like k."},
                                   {"dv", "Like v."},
                                   {"dg", "Like g."},
                                   {"d_beta", "Like beta."},
                                   {"d_initial_state", "Like initial_state, or f32.", true}},
                                  InferBackward);
  op.inputs.push_back(
      {"d_final_state", FloatDTypes(), "The gradient of final_state. By default, zeros.", true});
  return op;
}

const bool kRegistered = RegisterOp(kForward) && RegisterOp(Backward());

}  // namespace

Binder::Binder(const Problem& problem)
    : params_{.base = attention::ParamsOf(*attention::AsAttention(problem)),
              .g_dtype = problem.input(kG).dtype,
              .beta_dtype = problem.input(kBeta).dtype},
      shared_(*problem.op) {
  if (problem.has_input(kInitialState)) params_.initial_dtype = problem.input(kInitialState).dtype;
}

Params Binder::BindInputs(const LaunchArgs& args) const {
  Params p = params_;
  p.base = shared_.Bind(p.base, args);
  p.g = args.inputs[kG];
  p.beta = args.inputs[kBeta];
  p.initial_state = args.inputs[kInitialState];
  return p;
}

Params Binder::Bind(const LaunchArgs& args) const {
  Params p = BindInputs(args);
  p.base.out = args.outputs[kOut];
  p.final_state = static_cast<float*>(args.outputs[kFinalState]);
  return p;
}

}  // namespace kernelserve::kda
