#include "kernels/ops/transition/composition.h"

#include "kernels/lib/pairformer/composer.h"
#include "kernels/ops/transition/op.h"

namespace kernelserve::transition {
namespace {

using pairformer::Buffer;
using pairformer::Composer;
using pairformer::PackedWeights;

Result<Plan> PlanSlices(pairformer::StepRunner run, const Problem& problem, Composer& composer,
                        pairformer::Slices slices) {
  const Params p = ParamsOf(problem);
  KS_ASSIGN_OR_RETURN(const Buffer normal, composer.Add({p.product, {slices.size, p.channels}}));
  KS_ASSIGN_OR_RETURN(const Buffer inner, composer.Add({p.product, {slices.size, p.inner}}));
  // Whether the last gemm can write the result itself.
  const bool direct = slices.count() == 1 && !problem.has_input(kMask);
  KS_ASSIGN_OR_RETURN(const Buffer update,
                      composer.Add({DType::kF32, {direct ? 0 : slices.size, p.channels}}));
  KS_ASSIGN_OR_RETURN(
      const InnerCall widen,
      composer.Call("fused_linear",
                    {{"x", normal.spec}, {"weight", {p.product, {2 * p.inner, p.channels}}}},
                    {{"gate", "silu"}}));
  NamedSpecs inputs = {{"a", inner.spec}, {"b", {p.product, {p.channels, p.inner}}}};
  if (direct && p.residual) inputs["c"] = {p.dtype, normal.spec.shape};
  KS_ASSIGN_OR_RETURN(
      const InnerCall narrow,
      composer.Call("gemm", inputs, pairformer::LinearAttrs(direct ? p.dtype : DType::kF32)));
  PackedWeights weights(problem, p.product);
  const int64_t gate_up = weights.Stack({kGateWeight, kUpWeight}, p.inner * p.channels);
  const int64_t down = weights.Stack({kDownWeight}, p.inner * p.channels);

  Plan plan = composer.Finish([=, operands = Operands(problem),
                               inner_at = composer.inner_at()](const LaunchArgs& args) -> Status {
    const pairformer::Lines lines = {{1, 1, 1, slices.size}, p.channels};
    for (int64_t slice = 0; slice < slices.count(); ++slice) {
      const int64_t first = slices.First(slice);
      const pairformer::Strided x = Dense(operands.input(args, kX), lines, first * p.channels);
      KS_RETURN_IF_ERROR(run(args, pairformer::Normalize{lines,
                                                         Dense(normal.in(args), lines),
                                                         x,
                                                         {operands.input(args, kNormWeight)},
                                                         {operands.input(args, kNormBias)},
                                                         p.eps}));
      KS_RETURN_IF_ERROR(widen.Launch(args,
                                      {normal.in(args).data, PackedWeights::At(args, gate_up)},
                                      inner.in(args).data, inner_at));
      KS_RETURN_IF_ERROR(narrow.Launch(args,
                                       {inner.in(args).data, PackedWeights::At(args, down),
                                        direct && p.residual ? args.inputs[kX] : nullptr},
                                       direct ? args.outputs[0] : update.in(args).data, inner_at));
      if (direct) break;
      KS_RETURN_IF_ERROR(run(
          args, pairformer::Combine{.lines = lines,
                                    .out = Dense(operands.output(args, 0), lines, x.first),
                                    .value = Dense(update.in(args), lines),
                                    .factor = {operands.input(args, kMask), {0, 0, 0, 1}, first, 0},
                                    .residual = p.residual ? x : pairformer::Strided()}));
    }
    return {};
  });
  plan.packing = weights.Finish(run);
  return plan;
}

}  // namespace

Result<Plan> Compose(pairformer::StepRunner run, const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& options) {
  return pairformer::PlanInSlices(ParamsOf(problem).rows, device, options,
                                  std::bind_front(PlanSlices, run, std::cref(problem)));
}

}  // namespace kernelserve::transition
