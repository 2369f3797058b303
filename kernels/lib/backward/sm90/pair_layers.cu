#include <algorithm>
#include <utility>

#include "kernels/lib/backward/schema.h"
#include "kernels/lib/backward/sm90/norm.h"
#include "kernels/lib/backward/sm90/pair_layers.h"
#include "kernels/lib/pairformer/schema.h"

namespace kernelserve::backward::hopper {
namespace {

using pairformer::kMask;
using pairformer::kNormWeight;
using pairformer::kX;

// Of `passes` over a matrix like x, with `products` by a square matrix.
Cost PairCost(const PairGrid& grid, int passes, int products) {
  const auto elements = static_cast<double>(grid.pairs()) * kWidth;
  return {2.0 * kWidth * products * elements, 2.0 * passes * elements};
}

FoldedMatrix MatrixOf(const Sequence& s, const Layer& layer, int64_t first, int64_t rows) {
  const auto from = [](const Tensor& tensor) {
    return TensorRef{tensor.data(), tensor.tensor.dtype};
  };
  return {.weight = from(s.Input(layer.parameters.weight).Rows(first, rows)),
          .bias = from(s.Input(layer.parameters.bias).Columns(first, rows)),
          .norm_weight = s.Input(layer.norm).tensor,
          .norm_bias = s.Input(layer.norm < 0 ? -1 : layer.norm + 1).tensor,
          .rows = static_cast<int>(rows),
          .permuted = layer.norm == kNormWeight};
}

}  // namespace

Status CheckPairLayers(const Problem& problem) {
  const TensorSpec& x = problem.input(kX);
  if (pairformer::OptionsOf(problem).product != DType::kBF16)
    return Decline("it multiplies in bf16");
  if (x.dim(-1) != kWidth) return Decline("it needs 128 channels");
  if (problem.GetBool("residual") && problem.input(DOutOf(problem)).dtype != x.dtype) {
    return Decline("with a residual, it needs d_out in the dtype of x");
  }
  if (x.elements() == 0 || x.elements() / kWidth >= kMostPairs) {
    return Decline("it needs at least one row, and fewer than 2^25");
  }
  return {};
}

void SumNormTerms(Sequence& s, int norm, const Tensor& terms) {
  s.Launch({}, [&](Stream* stream) {
    return SumParts({GradientOf(s, norm), terms.Columns(0, kWidth)},
                    {GradientOf(s, norm + 1), terms.Columns(kWidth, kWidth)}, stream);
  });
}

PairLayers::PairLayers(Sequence& s, const PairGrid& grid, std::vector<Layer> layers)
    : s_(s), grid_(grid), layers_(std::move(layers)), first_rows_({0}) {
  FoldArgs fold = {};  // NOLINT(bugprone-invalid-enum-default-initialization): set below.
  for (size_t i = 0; i < layers_.size(); ++i) {
    const int64_t rows = s.problem().input(layers_[i].parameters.weight).elements() / kWidth;
    fold.matrices[i] = MatrixOf(s, layers_[i], 0, rows);
    first_rows_.push_back(first_rows_.back() + rows);
  }
  const int64_t rows = first_rows_.back();
  weights_ = s.Matrix(DType::kBF16, rows, kWidth);
  biases_ = s.Matrix(DType::kF32, 1, rows);
  norm_terms_ = s.Matrix(DType::kF32, rows, 2 * kWidth);
  fold.rows = static_cast<int>(rows);
  fold.weights = weights_.data();
  fold.biases = biases_.data<float>();
  s.Launch({}, [&](Stream* stream) { return Fold(fold, stream); });

  const Tensor d_out = s.Input(DOutOf(s.problem()));
  const Tensor dropout = DropoutOf(s);
  const bool copies = d_out.tensor.dtype != DType::kBF16 || dropout.present() || grid.transposed ||
                      grid.pairs() != d_out.rows();
  standard_ = s.Matrix(DType::kBF16, grid.pairs(), kWidth);
  d_update_ = copies ? s.Matrix(DType::kBF16, grid.pairs(), kWidth) : d_out;
  notes_ = s.Matrix(DType::kU8, grid.tiles() * kTilePairs, sizeof(PairNote));
  s.Launch(PairCost(grid, 6, 0), [&](Stream* stream) {
    return Standardize({.grid = grid,
                        .x = s.Input(kX).tensor,
                        .mask = s.Input(kMask).tensor,
                        .d_out = d_out.tensor,
                        .dropout = dropout,
                        .eps = pairformer::OptionsOf(s.problem()).eps,
                        .standard = standard_.data(),
                        .d_update = copies ? d_update_.data() : nullptr,
                        .notes = notes_.data<PairNote>()},
                       stream);
  });
  d_standard_ = s.Matrix(DType::kBF16, grid.tiles() * kTilePairs, kWidth);
}

Tensor PairLayers::Weights(int layer, int count) const {
  return weights_.Rows(first_rows_[layer], first_rows_[layer + count] - first_rows_[layer]);
}

Tensor PairLayers::Biases(int layer, int count) const {
  return biases_.Columns(first_rows_[layer], first_rows_[layer + count] - first_rows_[layer]);
}

void PairLayers::Project(int first, const Tensor (&planes)[2]) const {
  ProjectArgs args = {.planes = {planes[0], planes[1]},
                      .standard = standard_,
                      .notes = notes_.data<PairNote>(),
                      .processors = static_cast<int>(s_.processors())};
  for (int i = 0; i < 4; ++i) {
    args.pairs[i / 2].weights[i % 2] = Weights(first + i).data();
    args.pairs[i / 2].biases[i % 2] = Biases(first + i).data<float>();
  }
  s_.Launch(PairCost(grid_, 3, 1), [&](Stream* stream) { return ProjectPlanes(args, stream); });
}

UnfoldedMatrix PairLayers::Unfolded(Features features) const {
  const auto [index, first] = features;
  const Layer& layer = layers_[index];
  const int64_t rows = std::min<int64_t>(Weights(index).rows(), kWidth);
  return {
      MatrixOf(s_, layer, first, rows),
      GradientOf(s_, layer.parameters.weight).Columns(first * kWidth, rows * kWidth).data<float>(),
      GradientOf(s_, layer.parameters.bias).Columns(first, rows).data<float>(),
      norm_terms_.Rows(first_rows_[index] + first, rows).data<float>()};
}

void PairLayers::Backward(const LinearTensors& tensors, Features value, Features logit,
                          bool is_last) {
  const Sequence::Scope scope(s_);
  const pairformer::Options options = pairformer::OptionsOf(s_.problem());
  // A block's weights and their gradients are as many bytes as four tiles.
  const int64_t blocks = std::min(CeilDiv(grid_.tiles(), 4), s_.processors());
  LinearBackwardArgs args = {
      .tensors = tensors,
      .standard = standard_,
      .notes = notes_.data<PairNote>(),
      .eps = options.eps,
      .d_standard = d_standard_.data(),
      .adds = std::exchange(has_d_standard_, true),
      .dx = s_.Output(is_last ? kDx : -1).tensor,
      .residual = s_.Input(is_last && options.residual ? DOutOf(s_.problem()) : -1).tensor,
      .d_weights = s_.Matrix(DType::kF32, blocks * 2 * kWidth, kWidth).data<float>(),
      .d_biases = s_.Matrix(DType::kF32, blocks, 2 * kWidth).data<float>(),
      .blocks = static_cast<int>(blocks)};
  for (int i = 0; i < 2; ++i) {
    const auto [layer, first] = i == 0 ? value : logit;
    args.pair.weights[i] = Weights(layer).Rows(first, kWidth).data();
    args.pair.biases[i] = Biases(layer).Columns(first, kWidth).data<float>();
  }
  s_.Launch(PairCost(grid_, 8, 1), [&](Stream* stream) -> Status {
    KS_RETURN_IF_ERROR(LinearBackward(args, stream));
    return Unfold({{Unfolded(value), Unfolded(logit)}, args.d_weights, args.d_biases, args.blocks},
                  stream);
  });
}

void PairLayers::ExtraWeightGradient(int layer, const Tensor& d_out) const {
  const Sequence::Scope scope(s_);
  const Tensor sums = s_.Matrix(DType::kF32, d_out.rows(), kWidth);
  s_.Gemm(sums, d_out, standard_);
  s_.Launch({}, [&](Stream* stream) {
    return Unfold({{Unfolded({layer})}, sums.data<float>(), nullptr, 1}, stream);
  });
}

void PairLayers::NormGradients() const {
  for (size_t begin = 0, end = 0; begin < layers_.size(); begin = end) {
    const int norm = layers_[begin].norm;
    while (end < layers_.size() && layers_[end].norm == norm) ++end;
    if (norm < 0) continue;
    SumNormTerms(s_, norm,
                 norm_terms_.Rows(first_rows_[begin], first_rows_[end] - first_rows_[begin]));
  }
}

}  // namespace kernelserve::backward::hopper
