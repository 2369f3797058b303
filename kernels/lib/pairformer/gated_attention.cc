#include "kernels/lib/pairformer/gated_attention.h"

#include <optional>
#include <vector>

#include "kernels/lib/pairformer/composer.h"

namespace kernelserve::pairformer {
namespace {

// What a launch needs. A slice is some rows of every batch entry.
struct AttentionLauncher : GatedAttention, Options {
  StepRunner run;
  Operands operands;
  Slices slices;
  AttendAndGate at_once = nullptr;
  int64_t channels = 0;
  int64_t heads = 0;
  int64_t head_size = 0;

  Buffer bias = {};
  Buffer normal = {};                // [pairs,C]
  Buffer projected = {};             // [pairs,4*H*D]: q, k, v and the gate.
  std::vector<Buffer> by_head = {};  // q, k, v and the core's result, equally far apart.
  Buffer mask = {};
  Buffer gated = {};
  Buffer update = {};
  int64_t in_weights = 0;  // Offsets among the packed weights.
  int64_t in_biases = 0;
  int64_t out_weights = 0;
  int64_t inner_at = 0;
  std::optional<InnerCall> project_bias = {};
  std::optional<InnerCall> project_in = {};
  std::optional<InnerCall> core = {};
  std::optional<InnerCall> project_out = {};

  Status operator()(const LaunchArgs& args) const {
    const auto& in = args.inputs;
    if (project_bias) {
      KS_RETURN_IF_ERROR(project_bias->Launch(
          args, {in[z], in[pair_norm_weight], in[pair_norm_weight + 1], in[kBiasWeight]},
          Bias(args), inner_at));
    }
    for (int64_t slice = 0; slice < slices.count(); ++slice) {
      KS_RETURN_IF_ERROR(Project(args, slices.First(slice)));
      KS_RETURN_IF_ERROR(
          core ? Attend(args, slices.First(slice))
               : at_once(args.stream,
                         {projected.in(args).data, Bias(args), operands.input(args, kMask),
                          gated.in(args).data, batch, tokens, heads, head_size, unmask_empty}));
      KS_RETURN_IF_ERROR(Update(args, slices.First(slice)));
    }
    return {};
  }

  int64_t width() const { return heads * head_size; }
  // Whether the last gemm can write the result itself.
  bool in_order() const { return !transposed && slices.count() == 1; }

  void* Bias(const LaunchArgs& args) const {
    return z < 0 ? args.inputs[kBiasWeight] : bias.in(args).data;
  }

  Lines Tokens() const { return {{1, batch, slices.size, tokens}, channels}; }

  // A slice's tokens in x, in the result or in the mask, which have `size` values for each.
  Strided InSlice(TensorRef tensor, int64_t first_row, int64_t size) const {
    const int64_t row = transposed ? size : tokens * size;
    const int64_t token = transposed ? rows * size : size;
    return {tensor, {0, rows * tokens * size, row, token}, first_row * row};
  }

  Status Project(const LaunchArgs& args, int64_t first_row) const {
    const Lines lines = Tokens();
    const Strided x = InSlice(operands.input(args, kX), first_row, channels);
    const Strided out = Dense(normal.in(args), lines);
    const Strided weight = {operands.input(args, kNormWeight)};
    KS_RETURN_IF_ERROR(
        weight.present()
            ? run(args, Normalize{lines, out, x, weight, {operands.input(args, kNormBias)}, eps})
            : run(args, Combine{lines, out, x}));
    return project_in->Launch(args,
                              {normal.in(args).data, PackedWeights::At(args, in_weights),
                               q_bias >= 0 ? PackedWeights::At(args, in_biases) : nullptr},
                              projected.in(args).data, inner_at);
  }

  Status Attend(const LaunchArgs& args, int64_t first_row) const {
    const int64_t w = width();
    const Lines lines = {{3, batch * slices.size, heads, tokens}, head_size};
    Strided split = Dense(by_head[0].in(args), lines);
    split.strides[0] = (by_head[1].offset - by_head[0].offset) / SizeOf(product);
    const Strided joined = {projected.in(args), {w, tokens * 4 * w, head_size, 4 * w}};
    KS_RETURN_IF_ERROR(run(args, Combine{lines, split, joined}));

    Strided given = InSlice(operands.input(args, kMask), first_row, 1);
    if (given.present()) {
      const Lines keys = {{1, batch, slices.size, 1}, tokens};
      given.along = given.strides[3];
      KS_RETURN_IF_ERROR(
          run(args, StageMask{keys, Dense(mask.in(args), keys), given, unmask_empty}));
    }
    KS_RETURN_IF_ERROR(
        core->Launch(args,
                     {by_head[0].in(args).data, by_head[1].in(args).data, by_head[2].in(args).data,
                      Bias(args), given.present() ? mask.in(args).data : nullptr},
                     by_head[3].in(args).data, inner_at));

    const Lines by_token = {{1, batch * slices.size, tokens, heads}, head_size};
    return run(
        args,
        Combine{.lines = by_token,
                .out = Dense(gated.in(args), by_token),
                .value = {by_head[3].in(args), {0, tokens * w, head_size, tokens * head_size}},
                .gate = {projected.in(args), {0, tokens * 4 * w, 4 * w, head_size}, 3 * w}});
  }

  Status Update(const LaunchArgs& args, int64_t first_row) const {
    void* const weights = PackedWeights::At(args, out_weights);
    const TensorRef added = residual ? operands.input(args, kX) : TensorRef();
    if (in_order()) {
      return project_out->Launch(args, {gated.in(args).data, weights, added.data}, args.outputs[0],
                                 inner_at);
    }
    KS_RETURN_IF_ERROR(
        project_out->Launch(args, {gated.in(args).data, weights}, update.in(args).data, inner_at));
    return run(args, Combine{.lines = Tokens(),
                             .out = InSlice(operands.output(args, 0), first_row, channels),
                             .value = Dense(update.in(args), Tokens()),
                             .residual = InSlice(added, first_row, channels)});
  }
};

Status AddBuffers(const Problem& problem, Composer& composer, AttentionLauncher& l) {
  const int64_t pairs = l.batch * l.slices.size * l.tokens;
  l.bias.spec = {l.product, {l.batch, 1, l.heads, l.tokens, l.tokens}};
  if (l.z < 0) {
    l.bias.spec.dtype = problem.input(kBiasWeight).dtype;
  } else {
    KS_ASSIGN_OR_RETURN(l.bias, composer.Add(l.bias.spec, Composer::kOnce));
  }
  KS_ASSIGN_OR_RETURN(l.normal, composer.Add({l.product, {pairs, l.channels}}));
  KS_ASSIGN_OR_RETURN(l.projected, composer.Add({l.product, {pairs, 4 * l.width()}}));
  l.by_head.resize(l.at_once == nullptr ? 4 : 0);
  for (Buffer& buffer : l.by_head) {
    KS_ASSIGN_OR_RETURN(
        buffer,
        composer.Add({l.product, {l.batch, l.slices.size, l.heads, l.tokens, l.head_size}}));
  }
  KS_ASSIGN_OR_RETURN(l.mask,
                      composer.Add({DType::kF32, {l.batch, l.slices.size, 1, 1, l.tokens}}));
  KS_ASSIGN_OR_RETURN(l.gated, composer.Add({l.product, {pairs, l.width()}}));
  if (!l.in_order()) {
    KS_ASSIGN_OR_RETURN(l.update, composer.Add({DType::kF32, {pairs, l.channels}}));
  }
  l.inner_at = composer.inner_at();
  return {};
}

Result<InnerCall> BiasCall(const Problem& problem, Composer& composer, const AttentionLauncher& l) {
  NamedSpecs inputs = {{"z", problem.input(l.z)},
                       {"norm.weight", problem.input(l.pair_norm_weight)},
                       {"proj.weight", problem.input(kBiasWeight)}};
  if (const int bias = l.pair_norm_weight + 1; problem.has_input(bias)) {
    inputs["norm.bias"] = problem.input(bias);
  }
  return composer.Call("pair_bias", inputs,
                       {{"transpose", l.transposed_bias},
                        {"eps", problem.GetFloat("eps")},
                        {"precision", problem.GetString("precision")},
                        {"out_dtype", std::string(DTypeName(l.product))}},
                       Composer::kOnce);
}

Status AddCalls(const Problem& problem, Composer& composer, AttentionLauncher& l) {
  if (l.z >= 0) {
    KS_ASSIGN_OR_RETURN(l.project_bias, BiasCall(problem, composer, l));
  }

  NamedSpecs inputs = {{"a", l.normal.spec}, {"b", {l.product, {4 * l.width(), l.channels}}}};
  if (l.q_bias >= 0) inputs["c"] = {l.product, {4 * l.width()}};
  KS_ASSIGN_OR_RETURN(l.project_in, composer.Call("gemm", inputs, LinearAttrs(l.product)));

  if (l.at_once == nullptr) {
    const TensorSpec& q = l.by_head[0].spec;
    inputs = {{"q", q}, {"k", q}, {"v", q}, {"bias", l.bias.spec}};
    if (problem.has_input(kMask)) inputs["mask"] = l.mask.spec;
    KS_ASSIGN_OR_RETURN(l.core, composer.Call("triangle_attention_core", inputs, {}));
  }

  inputs = {{"a", l.gated.spec}, {"b", {l.product, {l.channels, l.width()}}}};
  if (l.in_order() && l.residual) inputs["c"] = {l.dtype, l.normal.spec.shape};
  KS_ASSIGN_OR_RETURN(
      l.project_out,
      composer.Call("gemm", inputs, LinearAttrs(l.in_order() ? l.dtype : DType::kF32)));
  return {};
}

}  // namespace

int64_t HeadsOf(const GatedAttention& layer, const Problem& problem) {
  return problem.input(kBiasWeight).dim(layer.z < 0 ? -3 : 0);
}

Result<Plan> PlanGatedAttention(const GatedAttention& layer, StepRunner run, const Problem& problem,
                                const DeviceInfo& device, const PlanOptions& options,
                                AttendAndGate at_once) {
  return PlanInSlices(
      layer.rows, device, options, [&](Composer& composer, Slices slices) -> Result<Plan> {
        AttentionLauncher l = {layer, OptionsOf(problem), run, Operands(problem), slices, at_once};
        l.channels = problem.input(kX).dim(-1);
        l.heads = HeadsOf(layer, problem);
        l.head_size = problem.input(kQWeight).dim(0) / l.heads;
        KS_RETURN_IF_ERROR(AddBuffers(problem, composer, l));
        KS_RETURN_IF_ERROR(AddCalls(problem, composer, l));

        PackedWeights weights(problem, l.product);
        const int64_t matrix = l.width() * l.channels;
        l.in_weights = weights.Stack({kQWeight, kKWeight, kVWeight, kGateWeight}, matrix);
        l.out_weights = weights.Stack({kToOutWeight}, matrix);
        if (l.q_bias >= 0) l.in_biases = weights.Stack({l.q_bias, -1, -1, -1}, l.width());
        Plan plan = composer.Finish(l);
        if (l.core) plan.config = l.core->kernel().name;
        plan.packing = weights.Finish(run);
        return plan;
      });
}

}  // namespace kernelserve::pairformer
