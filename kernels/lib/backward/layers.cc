#include "kernels/lib/backward/layers.h"

#include <algorithm>
#include <utility>

#include "kernels/core/shape_checks.h"
#include "kernels/lib/backward/schema.h"

namespace kernelserve::backward {
namespace {

bool Has(const Sequence& s, int input) { return input >= 0 && s.problem().has_input(input); }

void Sum(Sequence& s, const Tensor& out, const Tensor& in, bool accumulate) {
  if (out.present()) s.Run(in.lines, SumRows{out, in, accumulate});
}

float EpsOf(const Sequence& s) { return static_cast<float>(s.problem().GetFloat("eps")); }

}  // namespace

bool StartSublayer(Sequence& s) {
  s.Zero(s.Output(kDWeights));
  return s.problem().input(0).elements() > 0;
}

Tensor GradientOf(const Sequence& s, int input) {
  if (!Has(s, input)) return {};
  return s.Output(kDWeights).Columns(GradientOffset(s.problem(), input),
                                     s.problem().input(input).elements());
}

Tensor DropoutOf(const Sequence& s) {
  const int input = s.problem().op->InputIndex("dropout");
  if (!Has(s, input)) return {};
  const TensorSpec& x = s.problem().input(0);
  const Shape shape = {x.rank() == 4 ? x.dim(0) : 1, x.dim(-3), x.dim(-2), x.dim(-1)};
  const Shape strides = BroadcastStrides(s.problem().input(input).shape, shape);
  return {{s.Input(input).tensor, {0, strides[0], strides[1], strides[2]}, 0, strides[3]},
          {{1, shape[0], shape[1], shape[2]}, shape[3]}};
}

Tensor UpdateGradient(Sequence& s, DType dtype) {
  const Tensor d_out = s.Input(DOutOf(s.problem()));
  const Tensor factor = DropoutOf(s);
  if (!factor.present()) return d_out;
  const Tensor dropped = s.Buffer(dtype, factor.lines);
  s.Run(factor.lines, pairformer::Combine{.lines = factor.lines,
                                          .out = dropped,
                                          .value = d_out.As(factor.lines),
                                          .factor = factor});
  return dropped.As(d_out.lines);
}

Linear::Linear(Sequence& s, DType product, std::vector<Parameters> layers)
    : s_(s), layers_(std::move(layers)) {
  int64_t outputs = 0;
  bool biased = false;
  for (const Parameters& layer : layers_) {
    outputs += s.problem().input(layer.weight).dim(0);
    biased = biased || Has(s, layer.bias);
  }
  weight_ = s.Matrix(product, outputs, s.problem().input(layers_[0].weight).dim(1));
  if (biased) bias_ = s.Matrix(product, 1, outputs);
  int64_t first = 0;
  for (const Parameters& layer : layers_) {
    const int64_t count = s.problem().input(layer.weight).dim(0);
    s.Copy(weight_.Rows(first, count), s.Input(layer.weight));
    if (biased) s.Copy(bias_.Columns(first, count), s.Input(layer.bias));
    first += count;
  }
}

Tensor Linear::Forward(const Tensor& x) const {
  const Tensor out = s_.Matrix(weight_.tensor.dtype, x.rows(), weight_.rows());
  s_.Gemm(out, x, weight_, {.trans_b = true, .bias = bias_});
  return out;
}

Tensor Linear::InputGradient(const Tensor& d_out, DType dtype) const {
  const Tensor dx = s_.Matrix(dtype, d_out.rows(), weight_.width());
  s_.Gemm(dx, d_out, weight_);
  return dx;
}

// x and d_out are batches of matrices.
void Linear::AddProducts(const Tensor& x, const Tensor& d_out) const {
  const int64_t parts = x.lines.sizes[2];
  const Tensor products = s_.Buffer(DType::kF32, {{1, 1, parts, d_out.width()}, x.width()});
  s_.Gemm(products, d_out, x, {.trans_a = true});
  const Tensor flat = products.AsMatrix(parts, weight_.rows() * weight_.width());
  int64_t first = 0;
  for (const Parameters& layer : layers_) {
    const Tensor gradient = GradientOf(s_, layer.weight);
    Sum(s_, gradient, flat.Columns(first, gradient.width()), true);
    first += gradient.width();
  }
}

void Linear::AddWeightGradients(const Tensor& x, const Tensor& d_out) const {
  // A weight has few tiles and a long sum, which would leave most processors idle. So runs of rows
  // are a batch, and their products are summed afterwards. Each run starts aligned.
  constexpr int64_t kTile = 128;
  const Sequence::Scope scope(s_);
  const int64_t rows = x.rows();
  if (rows == 0) return;
  const int64_t tiles = CeilDiv(weight_.rows(), kTile) * CeilDiv(weight_.width(), kTile);
  const int64_t wanted = CeilDiv(2 * s_.processors(), std::max<int64_t>(tiles, 1));
  const int64_t run = wanted == 1 ? rows : RoundUp(CeilDiv(rows, wanted), kAlignment);
  const int64_t runs = rows / run;
  if (runs > 0) {
    AddProducts(x.As({{1, 1, runs, run}, x.width()}), d_out.As({{1, 1, runs, run}, d_out.width()}));
  }
  if (const int64_t rest = rows % run; rest > 0) {
    AddProducts(x.Rows(rows - rest, rest), d_out.Rows(rows - rest, rest));
  }
  if (!bias_.present()) return;

  const int64_t parts = std::min(CeilDiv(rows, kTile), 2 * s_.processors());
  const Tensor sums = s_.Matrix(DType::kF32, parts, d_out.width());
  Sum(s_, sums, d_out, false);
  int64_t first = 0;
  for (const Parameters& layer : layers_) {
    const int64_t count = s_.problem().input(layer.weight).dim(0);
    Sum(s_, GradientOf(s_, layer.bias), sums.Columns(first, count), true);
    first += count;
  }
}

Tensor LayerNorm::Forward(const Tensor& x, DType dtype) const {
  const Tensor out = s_.Buffer(dtype, x.lines);
  if (Has(s_, weight_)) {
    s_.Run(x.lines, pairformer::Normalize{x.lines,
                                          out,
                                          x,
                                          {s_.Input(weight_).tensor},
                                          {s_.Input(weight_ + 1).tensor},
                                          EpsOf(s_)});
  } else {
    s_.Copy(out, x);
  }
  return out.AsMatrix(out.rows(), out.width());
}

void LayerNorm::Backward(const Tensor& x, const Tensor& d_out, const Tensor& dx,
                         const Tensor& d_sum) const {
  if (!Has(s_, weight_)) {
    s_.Run(x.lines,
           pairformer::Combine{.lines = x.lines, .out = dx, .value = d_out, .residual = d_sum});
    return;
  }
  RunNormBackward(s_,
                  {.x = x,
                   .weight = s_.Input(weight_),
                   .d_out = d_out,
                   .d_sum = d_sum,
                   .dx = dx,
                   .d_weight = GradientOf(s_, weight_),
                   .d_bias = GradientOf(s_, weight_ + 1),
                   .eps = EpsOf(s_),
                   .centered = true},
                  true);
}

void RunNormBackward(Sequence& s, NormBackward norm, bool accumulate) {
  const Sequence::Scope scope(s);
  const int64_t rows = norm.x.rows();
  const int64_t width = norm.x.width();
  if (rows == 0 || width == 0) return;
  if (s.runner().norm != nullptr && s.runner().norm(s, norm, accumulate)) return;
  // As many as a GPU runs at once, since each one's sums are written and read again.
  const int64_t workers = s.processors() * (width > NormBackward::kWidestInOnePass / 2 ? 1 : 2);
  norm.parts = std::min(CeilDiv(rows, std::max<int64_t>(4, 4096 / width)), workers);
  if (width > NormBackward::kWidestInOnePass) norm.statistics = s.Matrix(DType::kF32, rows, 4);
  const auto in_parts = [&](Tensor& total) {
    return std::exchange(total, total.present() ? s.Matrix(DType::kF32, norm.parts, width) : total);
  };
  const Tensor d_weight = in_parts(norm.d_weight);
  const Tensor d_bias = in_parts(norm.d_bias);
  s.Run(norm.x.lines, norm);
  Sum(s, d_weight, norm.d_weight, accumulate);
  Sum(s, d_bias, norm.d_bias, accumulate);
}

}  // namespace kernelserve::backward
