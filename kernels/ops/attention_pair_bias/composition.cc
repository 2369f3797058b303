#include "kernels/ops/attention_pair_bias/composition.h"

#include "kernels/lib/pairformer/composer.h"
#include "kernels/lib/pairformer/gated_attention.h"
#include "kernels/ops/attention_pair_bias/op.h"

namespace kernelserve::attention_pair_bias {
namespace {

using pairformer::Buffer;
using pairformer::Lines;
using pairformer::Strided;

// A slice is some rows of the result, for every batch entry and head.
Result<Plan> PlanBiasSlices(pairformer::StepRunner run, const Problem& problem,
                            pairformer::Composer& composer, pairformer::Slices slices) {
  const BiasParams p = BiasParamsOf(problem);
  const int64_t pairs = p.batch * slices.size * p.n;
  KS_ASSIGN_OR_RETURN(const Buffer normal, composer.Add({p.product, {pairs, p.channels}}));
  KS_ASSIGN_OR_RETURN(const Buffer by_head, composer.Add({DType::kF32, {p.heads, pairs}}));
  KS_ASSIGN_OR_RETURN(
      const InnerCall project,
      composer.Call("gemm", {{"a", {p.product, {p.heads, p.channels}}}, {"b", normal.spec}},
                    pairformer::LinearAttrs(DType::kF32)));
  pairformer::PackedWeights weights(problem, p.product);
  weights.Stack({kBiasProjWeight}, p.heads * p.channels);

  Plan plan = composer.Finish([=, operands = Operands(problem),
                               inner_at = composer.inner_at()](const LaunchArgs& args) -> Status {
    const Lines in = {{1, p.batch, slices.size, p.n}, p.channels};
    const Lines out = {{1, p.heads, p.batch, slices.size}, p.n};
    const int64_t plane = p.n * p.n;
    Strided z = {operands.input(args, kBiasZ),
                 {0, plane * p.channels, p.n * p.channels, p.channels}};
    if (p.transposed) std::swap(z.strides[2], z.strides[3]);
    for (int64_t slice = 0; slice < slices.count(); ++slice) {
      const int64_t first = slices.First(slice);
      z.first = first * z.strides[2];
      KS_RETURN_IF_ERROR(run(args, pairformer::Normalize{in,
                                                         Dense(normal.in(args), in),
                                                         z,
                                                         {operands.input(args, kBiasNormWeight)},
                                                         {operands.input(args, kBiasNormBias)},
                                                         p.eps}));
      KS_RETURN_IF_ERROR(project.Launch(args, {args.packed, normal.in(args).data},
                                        by_head.in(args).data, inner_at));
      const Strided bias = {
          operands.output(args, 0), {0, plane, p.heads * plane, p.n}, first * p.n};
      KS_RETURN_IF_ERROR(run(args, pairformer::Combine{out, bias, Dense(by_head.in(args), out)}));
    }
    return {};
  });
  plan.packing = weights.Finish(run);
  return plan;
}

}  // namespace

pairformer::GatedAttention LayerOf(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  return {.batch = x.rank() == 3 ? x.dim(0) : 1,
          .rows = 1,
          .tokens = x.dim(-2),
          .unmask_empty = problem.GetString("fully_masked") == "unmasked",
          .z = problem.op->InputIndex("z"),
          .pair_norm_weight = kPairNormWeight,
          .q_bias = problem.has_input(kQBias) ? kQBias : -1};
}

Result<Plan> Compose(pairformer::StepRunner run, const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& options) {
  return PlanGatedAttention(LayerOf(problem), run, problem, device, options);
}

Result<Plan> ComposeBias(pairformer::StepRunner run, const Problem& problem,
                         const DeviceInfo& device, const PlanOptions& options) {
  return pairformer::PlanInSlices(BiasParamsOf(problem).n, device, options,
                                  std::bind_front(PlanBiasSlices, run, std::cref(problem)));
}

}  // namespace kernelserve::attention_pair_bias
