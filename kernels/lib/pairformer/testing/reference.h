// The layers of the Pairformer in float64, for its operators' references. The plain computation
// rounds weights and activations to the dtype of the products, as PyTorch's autocast does.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::pairformer {

using Doubles = std::vector<double>;

class Layers {
 public:
  Layers(const ReferenceRequest& request, DType product) : request_(request), product_(product) {}

  double Rounded(double value) const;
  // The row-th run of an input along its last axis.
  Doubles Row(int input, int64_t row) const;
  // A whole input, as a factor of products. Empty if it is absent.
  Doubles Weight(int input) const;
  // LayerNorm of a row with the weight `norm` and the bias after it, or the row alone without them.
  Doubles Normal(int input, int64_t row, int norm) const;
  Doubles Linear(const Doubles& weight, const Doubles& x, const Doubles& bias = {}) const;

  struct Key {
    std::span<const double> k;
    std::span<const double> v;
    double bias = 0;
    bool hidden = false;
  };
  // One query's attention in one head. If every key is hidden, all count alike.
  Doubles Attend(std::span<const double> q, const std::vector<Key>& keys, double scale) const;

 private:
  double Dot(std::span<const double> a, std::span<const double> b) const;

  const ReferenceRequest& request_;
  DType product_;
};

// How an attention sublayer's rows, of x and of the mask, belong together.
struct Neighbours {
  int64_t keys = 0;
  // The row of x that is a query's k-th key, and the row of z that gives that key's bias.
  std::function<int64_t(int64_t query, int64_t k)> key;
  std::function<int64_t(int64_t query, int64_t k)> bias;
  int z = 0;  // With -1, the bias itself stands in the place of its weight.
  int pair_norm = 0;
  int q_bias = -1;
  bool unmask_empty = false;
};

Doubles GatedAttentionReference(const ReferenceRequest& request, const Neighbours& neighbours);

}  // namespace kernelserve::pairformer
