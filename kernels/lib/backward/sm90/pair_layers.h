// The layers of a sublayer with 128 channels on Hopper, in bf16, with their gradients.
//
// x is standardised once, and a LayerNorm's weight and bias are folded into the layers that read
// it. Their gradients follow from those layers' own, so no kernel has to sum them over the pairs.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/lib/backward/layers.h"
#include "kernels/lib/backward/sm90/pair_kernels.h"

namespace kernelserve::backward::hopper {

inline constexpr int64_t kMostPairs = int64_t{1} << 25;  // Leaves room in 32 bits for padding.

// A linear layer, and the weight of the LayerNorm before it. Without one it is only rounded, and
// may have any shape.
struct Layer {
  Parameters parameters;
  int norm = -1;
};

// kWidth outputs of one of the layers.
struct Features {
  int layer = 0;
  int64_t first = 0;
};

// Declines a sublayer that PairLayers cannot take.
Status CheckPairLayers(const Problem& problem);

// Sums UnfoldedMatrix::norm_terms into the gradients of the LayerNorm whose weight is `norm`.
void SumNormTerms(Sequence& s, int norm, const Tensor& terms);

// For Runner::pair_bias. It takes 128 channels of f32 or bf16, and up to 16 heads.
bool PairBiasBackward(Sequence& s, const PairBiasGradient& bias);

// A sublayer's first input is x. Its mask and its norm's weight are the next two.
class PairLayers {
 public:
  // Layers that follow the same norm must be together.
  PairLayers(Sequence& s, const PairGrid& grid, std::vector<Layer> layers);

  // Matrices with a row for each pair of the grid. The channels of `standard` are permuted, as are
  // those of the weights that read it.
  const Tensor& standard() const { return standard_; }
  const Tensor& d_update() const { return d_update_; }
  // The folded weights and biases of `count` layers, one after another.
  Tensor Weights(int layer, int count = 1) const;
  Tensor Biases(int layer, int count = 1) const;

  // planes[i] = mask * value * sigmoid(logit), from the layers first + 2i and first + 2i + 1.
  void Project(int first, const Tensor (&planes)[2]) const;

  // Takes the gradients of two sets of features to their weights and to x. The last call writes dx.
  void Backward(const LinearTensors& tensors, Features value, Features logit, bool is_last);
  // For a layer that LinearTensors::d_extra belongs to. Its gradient must sum to 0 over the pairs.
  void ExtraWeightGradient(int layer, const Tensor& d_out) const;
  // After every other gradient.
  void NormGradients() const;

 private:
  UnfoldedMatrix Unfolded(Features features) const;

  Sequence& s_;
  PairGrid grid_;
  std::vector<Layer> layers_;
  std::vector<int64_t> first_rows_;  // Of each layer, and of their end.
  Tensor weights_;
  Tensor biases_;
  Tensor norm_terms_;  // Each row's share in the gradients of its norm's weight and bias.
  Tensor standard_;
  Tensor d_update_;
  Tensor notes_;
  Tensor d_standard_;
  bool has_d_standard_ = false;
};

}  // namespace kernelserve::backward::hopper
