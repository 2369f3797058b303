#include "kernels/lib/backward/attention.h"

#include <cmath>
#include <utility>

#include "kernels/lib/backward/layers.h"
#include "kernels/lib/backward/schema.h"

namespace kernelserve::backward {
namespace {

// Five or six batched GEMMs around a softmax, with the scores in the workspace.
void AttendWithGemms(Sequence& s, const Attention& a) {
  const DType product = a.q.tensor.dtype;
  const Tensor q = s.Staged(a.q, product);
  const Tensor k = s.Staged(a.k, product);
  const Tensor v = s.Staged(a.v, product);
  const Tensor d_out = s.Staged(a.d_out, product);

  Lines pairs = a.q.lines;
  pairs.width = a.bias.width();
  const Tensor products = s.Buffer(DType::kF32, pairs);
  const Tensor d_probabilities = s.Buffer(DType::kF32, pairs);
  const Tensor probabilities = s.Buffer(product, pairs);
  const Tensor d_scores = s.Buffer(product, pairs);
  s.Gemm(products, q, k, {.trans_b = true});
  s.Gemm(d_probabilities, d_out, v, {.trans_b = true});
  Strided bias = a.bias;
  Strided mask = a.mask;
  bias.strides[0] = mask.strides[2] = mask.strides[3] = 0;
  s.Run(pairs, SoftmaxBackward{pairs, products, bias, mask, d_probabilities, probabilities,
                               d_scores, a.scale, a.additive_mask});

  const int64_t shared = a.d_bias.rows() * a.d_bias.width();
  const Tensor by_row = d_scores.AsMatrix(d_scores.lines.sizes[0], shared);
  s.Run(by_row.lines, SumRows{a.d_bias.AsMatrix(1, shared), by_row, true});
  const auto multiply = [&](const Tensor& out, const Tensor& left, const Tensor& right,
                            const GemmOptions& options) {
    const Sequence::Scope scope(s);
    const Tensor dense = s.Buffer(product, out.lines);
    s.Gemm(dense, left, right, options);
    s.Copy(out, dense);
  };
  if (a.out.present()) multiply(a.out, probabilities, v, {});
  multiply(a.dq, d_scores, k, {.alpha = a.scale});
  multiply(a.dk, d_scores, q, {.trans_a = true, .alpha = a.scale});
  multiply(a.dv, probabilities, d_out, {.trans_a = true});
}

// Each slice is some rows of every batch entry. The bias's gradient is whole only after the last,
// so the gradient of the normalised x waits for it in the workspace.
class GatedSublayer : pairformer::GatedAttention, pairformer::Options {
 public:
  using enum pairformer::AttentionInput;

  GatedSublayer(Sequence& s, const GatedAttention& layer)
      : GatedAttention(layer),
        Options(pairformer::OptionsOf(s.problem())),
        s_(s),
        x_(s.Input(kX)),
        d_out_(s.Input(DOutOf(s.problem()))),
        d_update_(UpdateGradient(s, product)),
        heads_(s.problem().input(kBiasWeight).dim(0)),
        width_(s.problem().input(kQWeight).dim(0)),
        norm_(s, kNormWeight),
        projections_(s, product, {{kQWeight, q_bias}, {kKWeight}, {kVWeight}, {kGateWeight}}),
        to_out_(s, product, {{kToOutWeight}}),
        bias_(s.Buffer(DType::kF32, {{1, batch, heads_, tokens}, tokens})),
        d_bias_(s.Buffer(DType::kF32, bias_.lines)),
        d_normal_(s.Buffer(product, x_.lines)) {}

  void Run() const {
    ProjectBias();
    s_.Zero(d_bias_);
    s_.InSlices(rows, [&](int64_t first, int64_t count) { Attend(first, count); });
    BiasBackward();
    if (z != kX) norm_.Backward(x_, d_normal_, s_.Output(kDx), residual ? d_out_ : Tensor());
  }

 private:
  void ProjectBias() const {
    const Problem& problem = s_.problem();
    const int norm_bias = pair_norm_weight + 1;
    s_.Call("pair_bias", bias_,
            {s_.Input(z), s_.Input(pair_norm_weight), s_.Input(norm_bias), s_.Input(kBiasWeight)},
            [&](NamedSpecs& inputs, Attrs& attrs) {
              inputs = {{"z", problem.input(z)},
                        {"norm.weight", problem.input(pair_norm_weight)},
                        {"proj.weight", problem.input(kBiasWeight)}};
              if (problem.has_input(norm_bias)) inputs["norm.bias"] = problem.input(norm_bias);
              // pair_bias would multiply in bf16 unless z itself is f16.
              const bool narrow = product == DType::kBF16 ||
                                  (product == DType::kF16 && problem.input(z).dtype == product);
              attrs = {{"transpose", transposed_bias},
                       {"eps", problem.GetFloat("eps")},
                       {"precision", narrow ? "default" : "exact"},
                       {"out_dtype", "f32"}};
            });
  }

  // Some rows of a tensor that is laid out like x, with `size` values for each token, along the
  // axes [rows,batch,1,tokens].
  Tensor InSlice(const Tensor& whole, int64_t size, int64_t first, int64_t count) const {
    const int64_t row = transposed ? size : tokens * size;
    const int64_t token = transposed ? rows * size : size;
    return {{whole.tensor, {row, rows * tokens * size, 0, token}, whole.first + first * row},
            {{count, batch, 1, tokens}, size}};
  }

  // One of the H*D wide parts of a slice's matrix, along the axes of an Attention.
  Tensor ByHead(const Tensor& matrix, int64_t part, int64_t count) const {
    const int64_t token = matrix.width();
    return {{matrix.tensor,
             {batch * tokens * token, tokens * token, width_ / heads_, token},
             matrix.first + part * width_},
            {{count, batch, heads_, tokens}, width_ / heads_}};
  }

  void Attend(int64_t first, int64_t count) const {
    const int64_t channels = x_.width();
    const Tensor normal = norm_.Forward(InSlice(x_, channels, first, count), product);
    const Tensor projected = projections_.Forward(normal);
    const Tensor logits = projected.Columns(3 * width_, width_);
    const Tensor d_update = s_.Staged(InSlice(d_update_, channels, first, count), product)
                                .AsMatrix(normal.rows(), channels);
    const Tensor d_gated = to_out_.InputGradient(d_update, DType::kF32);
    const Tensor d_attended = s_.Buffer(product, d_gated.lines);
    s_.Run(d_gated.lines, pairformer::Combine{d_gated.lines, d_attended, d_gated, logits});

    const Tensor attended = s_.Buffer(product, d_gated.lines);
    const Tensor d_projected = s_.Buffer(product, projected.lines);
    Tensor mask = InSlice(s_.Input(kMask), 1, first, count);
    mask.along = mask.strides[3];
    mask.lines = {{count, batch, 1, 1}, tokens};
    const int64_t head_size = width_ / heads_;
    AttentionBackward(s_, {.q = ByHead(projected, 0, count),
                           .k = ByHead(projected, 1, count),
                           .v = ByHead(projected, 2, count),
                           .d_out = ByHead(d_attended, 0, count),
                           .out = ByHead(attended, 0, count),
                           .dq = ByHead(d_projected, 0, count),
                           .dk = ByHead(d_projected, 1, count),
                           .dv = ByHead(d_projected, 2, count),
                           .bias = bias_,
                           .d_bias = d_bias_,
                           .mask = mask,
                           .scale = static_cast<float>(1 / std::sqrt(head_size)),
                           .unmask_empty = unmask_empty,
                           .additive_mask = true});

    const Tensor& gated = d_attended;  // Which is no longer needed.
    s_.Run(gated.lines, GateBackward{.lines = gated.lines,
                                     .d_gated = d_gated,
                                     .value = attended,
                                     .logits = logits,
                                     .gated = gated,
                                     .d_logits = d_projected.Columns(3 * width_, width_)});
    to_out_.AddWeightGradients(gated, d_update);
    projections_.AddWeightGradients(normal, d_projected);
    const Tensor d_normal = InSlice(d_normal_, channels, first, count);
    s_.Copy(d_normal, projections_.InputGradient(d_projected, product).As(d_normal.lines));
  }

  void BiasBackward() const {
    if (const auto fused = s_.runner().pair_bias; fused != nullptr && z != kX) {
      if (fused(s_, {d_bias_, z, pair_norm_weight, kBiasWeight})) return;
    }
    const LayerNorm pair_norm(s_, pair_norm_weight);
    const Linear bias_proj(s_, product, {{kBiasWeight}});
    const Tensor pairs = s_.Input(z);
    const int64_t plane = tokens * tokens;
    Tensor by_head = {{d_bias_.tensor, {0, heads_ * plane, tokens, 1}, d_bias_.first, plane},
                      {{1, batch, tokens, tokens}, heads_}};
    if (transposed_bias) std::swap(by_head.strides[2], by_head.strides[3]);
    const Tensor by_pair = s_.Staged(by_head, product).AsMatrix(pairs.rows(), heads_);

    s_.InSlices(pairs.rows(), [&](int64_t first, int64_t count) {
      const Tensor slice = pairs.Rows(first, count);
      const Tensor d_bias = s_.Staged(by_pair.Rows(first, count), product);
      bias_proj.AddWeightGradients(pair_norm.Forward(slice, product), d_bias);
      const Tensor from_bias = bias_proj.InputGradient(d_bias, DType::kF32);
      if (z != kX) {
        pair_norm.Backward(slice, from_bias, s_.Output(kDz).Rows(first, count));
        return;
      }
      const Tensor sum = s_.Buffer(DType::kF32, slice.lines);
      s_.Run(sum.lines, pairformer::Combine{.lines = sum.lines,
                                            .out = sum,
                                            .value = from_bias,
                                            .residual = d_normal_.Rows(first, count)});
      norm_.Backward(slice, sum, s_.Output(kDx).Rows(first, count),
                     residual ? d_out_.Rows(first, count) : Tensor());
    });
  }

  Sequence& s_;
  Tensor x_;
  Tensor d_out_;
  Tensor d_update_;
  int64_t heads_;
  int64_t width_;  // H*D
  LayerNorm norm_;
  Linear projections_;  // q, k, v and the gate's logits.
  Linear to_out_;
  Tensor bias_;
  Tensor d_bias_;
  Tensor d_normal_;
};

}  // namespace

Attention WithDenseMask(Sequence& s, Attention attention) {
  if (!attention.mask.present()) return attention;
  const Tensor given = std::exchange(attention.mask, s.Buffer(DType::kF32, attention.mask.lines));
  s.Run(given.lines,
        pairformer::StageMask{given.lines, attention.mask, given, attention.unmask_empty});
  return attention;
}

void AttentionBackward(Sequence& s, const Attention& attention) {
  const Sequence::Scope scope(s);
  if (s.runner().flash == nullptr) {
    AttendWithGemms(s, WithDenseMask(s, attention));
  } else {
    s.runner().flash(s, attention);
  }
}

void GatedAttentionBackward(Sequence& s, const pairformer::GatedAttention& layer) {
  if (!StartSublayer(s)) return;
  const GatedSublayer sublayer(s, layer);
  if (s.ok()) sublayer.Run();
}

}  // namespace kernelserve::backward
