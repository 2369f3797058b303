#include "kernels/lib/attention/variant.h"

#include <algorithm>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/lib/backward/schema.h"

namespace kernelserve::attention {

Variant::Variant(const Problem& problem, const Attrs& defaults)
    : as_attention_(*AsAttention(problem, defaults)),
      shared_(*problem.op),
      out_(problem.op->InputIndex("out")),
      lse_(problem.op->InputIndex("lse")),
      d_out_(problem.op->InputIndex("d_out")),
      num_targets_(problem.op->InputIndex("num_targets")) {
  params.base = ParamsOf(as_attention_);
  params.backward = d_out_ >= 0;
  params.mask_gradient = std::ssize(problem.outputs) > kDMask && problem.has_output(kDMask);
  if (num_targets_ >= 0 && problem.has_input(num_targets_)) {
    params.num_targets = {.present = true,
                          .wide = problem.input(num_targets_).dtype == DType::kI64};
  }
}

VariantParams Variant::Bind(const LaunchArgs& args) const {
  const auto input = [&](int index) { return index < 0 ? nullptr : args.inputs[index]; };
  VariantParams p = params;
  p.base = shared_.Bind(p.base, args);
  p.base.lse = ResultsOf(args).lse;
  p.num_targets.data = input(num_targets_);
  p.d_out = input(d_out_);
  p.given_out = input(out_);
  p.given_lse = static_cast<const float*>(input(lse_));
  return p;
}

Results Variant::ResultsOf(const LaunchArgs& args) const {
  if (params.backward) {
    return {.dq = args.outputs[0], .dk = args.outputs[1], .dv = args.outputs[2]};
  }
  return {.out = args.outputs[kOut], .lse = static_cast<float*>(args.outputs[kLse])};
}

decltype(Kernel::plan) VariantOp::On(PlanVariant plan) const {
  return [make = make, plan](const Problem& problem, const DeviceInfo& device,
                             const PlanOptions& options) -> Result<Plan> {
    const Variant variant = make(problem);
    // OpDef::infer does not learn which outputs are asked for.
    if (variant.params.mask_gradient && !variant.params.base.mask.additive) {
      return InvalidArgument("output 'd_mask' needs a floating input 'mask'");
    }
    return plan(variant, device, options);
  };
}

std::vector<VariantOp>& Variants() {
  static std::vector<VariantOp> variants;
  return variants;
}

bool RegisterVariant(OpDef op, Variant (*make)(const Problem&), bool on_hopper) {
  op.describe_error = DescribeSequenceError;
  Variants().push_back({op.name, op.InputIndex("d_out") >= 0, make, on_hopper});
  return RegisterCpuKernel(op.name, "Threaded passes over tiles, with OpenBLAS products in f32.",
                           Variants().back().On(tile_loop::PlanOnCpu)) &&
         RegisterOp(std::move(op));
}

std::vector<InputDef> PackedInputs(bool separate_keys) {
  std::vector<InputDef> inputs = {
      {"q", FloatDTypes(), "Queries [Tq,Hq,D] with cu_seqlens_q, or else [B,Sq,Hq,D]."},
      {"k", FloatDTypes(),
       separate_keys ? "Keys [Tk,Hk,D] with cu_seqlens_k, or else [B,Sk,Hk,D]. Hk divides Hq."
                     : "Keys, shaped like q."},
      {"v", FloatDTypes(), "Values, shaped like k but with a head size of Dv."},
      Schema().inputs[kCuSeqlensQ]};
  if (separate_keys) inputs.push_back(Schema().inputs[kCuSeqlensK]);
  return inputs;
}

std::vector<AttrDef> WithAttentionAttrs(std::vector<AttrDef> attrs,
                                        std::initializer_list<std::string_view> names) {
  for (const AttrDef& attr : Schema().attrs) {
    if (std::ranges::find(names, attr.name) != names.end()) attrs.push_back(attr);
  }
  return attrs;
}

OpDef BackwardOf(OpDef forward) {
  auto infer = forward.infer;
  return backward::BackwardOf(
      std::move(forward),
      {{"dq", "Shaped like q."}, {"dk", "Shaped like k."}, {"dv", "Shaped like v."}},
      std::move(infer));
}

Result<Inferred> InferVariant(const Problem& problem, const Problem& as_attention) {
  const TensorSpec& out = as_attention.output(kOut);
  const double flops = as_attention.cost.flops;
  if (problem.op->InputIndex("d_out") < 0) return Inferred{.outputs = {out}, .flops = flops};
  for (const char* input : {"out", "d_out"}) {
    KS_RETURN_IF_ERROR(ExpectLike(problem, input, out, "as the forward pass's out is"));
  }
  KS_RETURN_IF_ERROR(
      ExpectLike(problem, "lse", as_attention.output(kLse), "as the forward pass's lse is"));
  // By convention five products against the forward pass's two, however many a kernel takes.
  return Inferred{.outputs = {problem.input(kQ), problem.input(kK), problem.input(kV)},
                  .flops = 2.5 * flops};
}

Result<Inferred> InferAsAttention(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const Problem as_attention, AsAttention(problem));
  return InferVariant(problem, as_attention);
}

Status ExpectLike(const Problem& problem, std::string_view input, const TensorSpec& like,
                  std::string_view meaning) {
  const int index = problem.op->InputIndex(input);
  if (index < 0 || problem.input(index) == like) return {};
  return BadInput(problem, index, StrCat(like, ", ", meaning));
}

}  // namespace kernelserve::attention
