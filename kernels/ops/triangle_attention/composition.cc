#include "kernels/ops/triangle_attention/composition.h"

#include <cmath>

#include "kernels/lib/pairformer/composer.h"
#include "kernels/lib/pairformer/gated_attention.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention {
namespace {

using pairformer::Buffer;
using pairformer::Combine;
using pairformer::Lines;
using pairformer::Strided;

// Hopper's `attention` kernels take no bias beside a mask, and the sum of the two would have N^3
// values. So the bias is the mask, and q and k get one more channel, whose product is -inf for a
// hidden key.
//
// A slice is some rows of one batch entry, which share a bias. If each entry has one row, it is
// some entries.
struct CoreLauncher : CoreParams {
  pairformer::StepRunner run;
  Operands operands;
  pairformer::Slices slices;
  int64_t groups = 0;  // How many times all the slices are taken.

  Buffer q = {};
  Buffer k = {};
  // A slice of these need not be aligned as `attention` asks, so it is copied.
  Buffer v = {};
  Buffer bias = {};
  Buffer out = {};
  int64_t inner_at = 0;
  std::vector<InnerCall> attend = {};

  bool whole() const { return groups == 1 && slices.count() == 1; }

  Status operator()(const LaunchArgs& args) const {
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t slice = 0; slice < slices.count(); ++slice) {
        KS_RETURN_IF_ERROR(Attend(args, group * slices.rows + slices.First(slice)));
      }
    }
    const Strided mask = {operands.input(args, kCoreMask), {0, 0, keys, 0}};
    if (!mask.present()) return {};
    const auto by_head = [&](TensorRef tensor, int64_t tokens) {
      return Dense(tensor, Lines{{1, 1, batch * rows, heads}, tokens * head_size});
    };
    return run(args, pairformer::MeanOfValues{{{1, 1, batch * rows, heads}, keys},
                                              by_head(operands.output(args, 0), queries),
                                              by_head(operands.input(args, kCoreV), keys),
                                              mask,
                                              queries,
                                              head_size});
  }

  Lines Tokens(int64_t count, int64_t width) const {
    return {{1, slices.size, heads, count}, width};
  }

  Strided InSlice(TensorRef tensor, int64_t first_row, int64_t tokens) const {
    return Dense(tensor, Tokens(tokens, head_size), first_row * heads * tokens * head_size);
  }

  Status Widen(const LaunchArgs& args, int64_t first_row) const {
    const Lines of_q = Tokens(queries, q.spec.dim(-1));
    const Lines of_k = Tokens(keys, k.spec.dim(-1));
    const Strided mask = {operands.input(args, kCoreMask), {0, keys, 0, 1}, first_row * keys};
    KS_RETURN_IF_ERROR(run(
        args, pairformer::AppendChannel{of_q, Dense(q.in(args), of_q),
                                        InSlice(operands.input(args, kCoreQ), first_row, queries),
                                        head_size, 1}));
    return run(args,
               pairformer::AppendChannel{of_k, Dense(k.in(args), of_k),
                                         InSlice(operands.input(args, kCoreK), first_row, keys),
                                         head_size, mask.present() ? -INFINITY : 0, mask});
  }

  Status Attend(const LaunchArgs& args, int64_t first_row) const {
    KS_RETURN_IF_ERROR(Widen(args, first_row));
    const auto launch = [&](void* values, void* biases, void* result) {
      return attend[0].Launch(args, {q.in(args).data, k.in(args).data, values, biases}, result,
                              inner_at);
    };
    if (whole()) return launch(args.inputs[kCoreV], args.inputs[kCoreBias], args.outputs[0]);

    const Lines of_v = Tokens(keys, head_size);
    KS_RETURN_IF_ERROR(run(args, Combine{of_v, Dense(v.in(args), of_v),
                                         InSlice(operands.input(args, kCoreV), first_row, keys)}));
    if (rows == 1 || first_row % rows == 0) {
      const Lines of_bias = {{1, bias.spec.dim(0), heads, queries}, keys};
      const int64_t first = first_row / rows * heads * queries * keys;
      KS_RETURN_IF_ERROR(
          run(args, Combine{of_bias, Dense(bias.in(args), of_bias),
                            Dense(operands.input(args, kCoreBias), of_bias, first)}));
    }
    KS_RETURN_IF_ERROR(launch(v.in(args).data, bias.in(args).data, out.in(args).data));
    const Lines of_out = Tokens(queries, head_size);
    return run(args, Combine{of_out, InSlice(operands.output(args, 0), first_row, queries),
                             Dense(out.in(args), of_out)});
  }
};

Result<Plan> PlanCoreSlices(pairformer::StepRunner run, const Problem& problem,
                            pairformer::Composer& composer, pairformer::Slices slices) {
  CoreLauncher l = {CoreParamsOf(problem), run, Operands(problem), slices};
  l.groups = l.batch * l.rows / slices.rows;
  const auto tokens = [&](int64_t count, int64_t width) {
    return TensorSpec{l.dtype, {slices.size, l.heads, count, width}};
  };
  const int64_t wide = RoundUp(l.head_size + (problem.has_input(kCoreMask) ? 1 : 0), 8);
  KS_ASSIGN_OR_RETURN(l.q, composer.Add(tokens(l.queries, wide)));
  KS_ASSIGN_OR_RETURN(l.k, composer.Add(tokens(l.keys, wide)));
  const TensorSpec v = tokens(l.keys, l.head_size);
  const TensorSpec bias = {problem.input(kCoreBias).dtype,
                           {l.rows == 1 ? slices.size : 1, l.heads, l.queries, l.keys}};
  if (!l.whole()) {
    KS_ASSIGN_OR_RETURN(l.v, composer.Add(v));
    KS_ASSIGN_OR_RETURN(l.bias, composer.Add(bias, pairformer::Composer::kOnce));
    KS_ASSIGN_OR_RETURN(l.out, composer.Add(tokens(l.queries, l.head_size)));
  }
  l.inner_at = composer.inner_at();
  KS_ASSIGN_OR_RETURN(
      InnerCall attend,
      composer.Call("attention", {{"q", l.q.spec}, {"k", l.k.spec}, {"v", v}, {"mask", bias}},
                    {{"layout", "bhsd"}, {"scale", double{l.scale}}}));
  l.attend.push_back(std::move(attend));
  Plan plan = composer.Finish(l);
  plan.config = l.attend[0].kernel().name;
  plan.estimated_seconds *= static_cast<double>(l.groups);
  return plan;
}

}  // namespace

Result<Plan> Compose(pairformer::StepRunner run, const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  const pairformer::GatedAttention layer = {.batch = p.batch,
                                            .rows = p.n,
                                            .tokens = p.n,
                                            .transposed = p.ending,
                                            .transposed_bias = p.transposed_bias};
  return PlanGatedAttention(layer, run, problem, device, options);
}

Result<Plan> ComposeCore(pairformer::StepRunner run, const Problem& problem,
                         const DeviceInfo& device, const PlanOptions& options) {
  const CoreParams p = CoreParamsOf(problem);
  return pairformer::PlanInSlices(p.rows == 1 ? p.batch : p.rows, device, options,
                                  std::bind_front(PlanCoreSlices, run, std::cref(problem)));
}

}  // namespace kernelserve::triangle_attention
