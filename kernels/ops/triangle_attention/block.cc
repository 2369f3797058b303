#include "kernels/ops/triangle_attention/block.h"

#include <string>
#include <vector>

#include "kernels/core/registry.h"
#include "kernels/core/rows.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention {
namespace {

using pairformer::Part;

std::vector<InputDef> BlockInputs() {
  std::vector<InputDef> inputs = {
      {"x", FloatDTypes(), "The pair representation, [B,N,N,C] or [N,N,C]."},
      {"mask", MaskDTypes(), "[B,N,N] or [N,N]. A pair with 0 is hidden as a key.", true}};
  const auto add = [&](const char* part, const char* op, std::initializer_list<const char*> layers,
                       bool optional = false) {
    const std::string doc = StrCat("As in ", op, ".");
    inputs.push_back({StrCat(part, ".norm.weight"), FloatDTypes(), doc, optional});
    inputs.push_back({StrCat(part, ".norm.bias"), FloatDTypes(), doc, true});
    for (const char* layer : layers) {
      inputs.push_back({StrCat(part, ".", layer, ".weight"), FloatDTypes(), doc, optional});
    }
  };
  for (const char* node : {"starting", "ending"}) {
    add(node, "triangle_attention", {"q_proj", "k_proj", "v_proj", "gate", "to_out", "bias_proj"});
  }
  add("transition", "transition", {"gate_proj", "up_proj", "down_proj"});
  add("pair_bias", "pair_bias", {"proj"}, true);
  return inputs;
}

Result<Inferred> InferBlock(const Problem& problem) {
  KS_ASSIGN_OR_RETURN(const BlockParts parts, PartsOf(problem));
  const TensorSpec& x = problem.input(kX);
  Inferred inferred = {
      .outputs = {x, {pairformer::OptionsOf(problem).product, pairformer::Leading(x, 3)}},
      .flops = parts.starting.problem.cost.flops + parts.ending.problem.cost.flops +
               parts.transition.problem.cost.flops};
  Shape& bias = inferred.outputs[kBlockBias].shape;
  bias.insert(bias.end(), {0, x.dim(-2), x.dim(-2)});
  if (parts.pair_bias) {
    bias = parts.pair_bias->problem.output(0).shape;
    inferred.flops += parts.pair_bias->problem.cost.flops;
  }
  return inferred;
}

const bool kBlockRegistered = RegisterOp({
    .name = "triangle_attention_block",
    .doc = "What follows the TriMuls in a Pairformer block: triangle attention around both nodes "
           "and the transition, each added to its input, and pair_bias of the result.",
    .inputs = BlockInputs(),
    .outputs = {{"out", "Like x."},
                {"bias",
                 "[B,H,N,N] or [H,N,N], in the dtype of the products. Without pair_bias's "
                 "weights, H is 0.",
                 true}},
    .attrs = pairformer::WithNormAttrs(
        {{"transpose_bias", AttrType::kBool, false, "The ending node's attribute."},
         {"mask_transition", AttrType::kBool, false,
          "The mask also multiplies the transition's update, as in OpenFold3."}}),
    .infer = InferBlock,
    .rows = RowsBeforeLastAxes(3, {"x", "mask"}),
});

}  // namespace

Result<BlockParts> PartsOf(const Problem& block) {
  const auto part = [&](const char* op, const char* prefix, Attrs attrs, bool masked) {
    attrs["eps"] = block.GetFloat("eps");
    attrs["precision"] = block.GetString("precision");
    return Part::Make(block, op, prefix, attrs, masked);
  };
  BlockParts parts;
  KS_ASSIGN_OR_RETURN(parts.starting,
                      part("triangle_attention", "starting", {{"residual", true}}, true));
  const Attrs ending = {
      {"residual", true}, {"node", "ending"}, {"transpose_bias", block.GetBool("transpose_bias")}};
  KS_ASSIGN_OR_RETURN(parts.ending, part("triangle_attention", "ending", ending, true));
  KS_ASSIGN_OR_RETURN(parts.transition, part("transition", "transition", {{"residual", true}},
                                             block.GetBool("mask_transition")));
  for (int input = 0; input < std::ssize(block.inputs) && !parts.pair_bias; ++input) {
    if (!block.has_input(input) || !block.op->inputs[input].name.starts_with("pair_bias")) continue;
    const std::string product(DTypeName(pairformer::OptionsOf(block).product));
    KS_ASSIGN_OR_RETURN(parts.pair_bias,
                        part("pair_bias", "pair_bias", {{"out_dtype", product}}, false));
  }
  return parts;
}

Result<Plan> ComposeBlock(pairformer::StepRunner /*run*/, const Problem& problem,
                          const DeviceInfo& device, const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(const BlockParts parts, PartsOf(problem));
  std::vector<const Part*> order = {&parts.starting, &parts.ending, &parts.transition};
  if (parts.pair_bias && problem.has_output(kBlockBias)) order.push_back(&*parts.pair_bias);

  // The parts' own workspace comes first, and then the ending node's result.
  const int64_t pair_bytes = RoundUp(problem.input(kX).bytes(), kAlignment);
  const int64_t limit = std::max<int64_t>(options.workspace_limit - pair_bytes - kAlignment, 0);
  Plan plan;
  pairformer::JoinedPacking packing;
  std::vector<std::pair<LaunchFn, pairformer::PartArgs>> calls;
  int64_t pairs_at = 0;
  for (const Part* part : order) {
    KS_ASSIGN_OR_RETURN(const PlannedKernel inner,
                        Registry::Global().Select(part->problem, device, {}, limit));
    calls.emplace_back(inner.plan.launch,
                       packing.Add(*part, inner.kernel->name, inner.plan.packing));
    pairs_at = std::max(pairs_at, RoundUp(inner.plan.workspace_bytes, kAlignment));
    plan.estimated_seconds += inner.plan.estimated_seconds;
  }
  plan.workspace_bytes = pairs_at + pair_bytes;
  plan.packing = packing.Finish();
  plan.launch = [calls, pairs_at](const LaunchArgs& args) -> Status {
    void* const out = args.outputs[kBlockOut];
    const std::array<void*, 5> tensors = {args.inputs[kX], out, args.workspace_at<void>(pairs_at),
                                          out, args.outputs[kBlockBias]};
    for (size_t i = 0; i < calls.size(); ++i) {
      const auto& [launch, part_args] = calls[i];
      KS_RETURN_IF_ERROR(launch(part_args(args, tensors[i], tensors[i + 1])));
    }
    return {};
  };
  return plan;
}

}  // namespace kernelserve::triangle_attention
