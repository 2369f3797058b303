// Reverse-mode differentiation in float64, for the references of backward operators. A reference
// records its forward pass, and Gradient plays that backwards. The plain computation rounds values
// and gradients where PyTorch's autocast does.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "kernels/harness/reference_tools.h"

namespace kernelserve::backward {

class Tape {
 public:
  // A matrix, with its gradient.
  struct Node {
    int64_t width = 0;
    int64_t rows = 0;
    std::vector<double> value;
    std::vector<double> gradient;
  };
  using Var = Node*;

  // Attention in `count` heads of `size` channels. The functions give offsets among the elements.
  struct Heads {
    int64_t count = 0;
    int64_t queries = 0;
    int64_t keys = 0;
    int64_t size = 0;
    double scale = 0;
    std::function<int64_t(int64_t head, int64_t query)> query;
    std::function<int64_t(int64_t head, int64_t key)> key;
    std::function<int64_t(int64_t head, int64_t query, int64_t key)> bias;
    std::function<bool(int64_t head, int64_t key)> hidden;
    bool unmask_empty = false;
    bool additive_mask = false;  // The scores of a wholly hidden row get a gradient.
  };

  Tape(const ReferenceRequest& request, DType product)
      : request_(request), product_(product), round_(request) {}

  // Null if it is absent or -1.
  Var Input(int input);
  // Over runs of `width` elements. The weight and the bias may be null.
  Var Norm(Var x, int64_t width, Var weight, Var bias, bool centered = true);
  // With the input `weight` and the one after it; x itself without them.
  Var LayerNorm(Var x, int weight);
  Var Linear(Var x, int weight, int bias = -1);
  Var Gate(Var value, Var logits, bool silu = false);
  // Multiplies each row by its element of the input `mask`, if that is present.
  Var Masked(Var x, int mask);
  // out[i,j] = the sum over k of a[i,k] * b[j,k], or of a[k,i] * b[k,j], on rows [B,n,n].
  Var Contract(Var a, Var b, int64_t n, bool incoming);
  Var Attend(Var q, Var k, Var v, Var bias, const Heads& heads);

  // Adds the input `input` to the gradient of `x`, if it is present.
  void Seed(Var x, int input);
  void PlayBackwards();
  // The requested rows of a whole result.
  std::vector<double> Rows(const std::vector<double>& whole) const;
  // The result of a sublayer whose update, before any residual, is `update`.
  std::vector<double> SublayerGradient(Var update);

 private:
  Var Make(int64_t rows, int64_t width);
  // Rounds to the dtype of the products, on the way back too.
  Var Cast(Var x);
  double Rounded(double value) const;
  // As an f32 sum would be, where that counts beside the rounding of the factors.
  double Dot(const double* a, int64_t a_step, const double* b, int64_t b_step, int64_t count) const;
  void Add(double& sum, double term) const { sum = round_.F32(sum + term); }
  std::vector<double> Probabilities(Var q, Var k, Var bias, const Heads& heads, int64_t head,
                                    int64_t query) const;

  const ReferenceRequest& request_;
  DType product_;
  Rounding round_;
  std::deque<Node> nodes_;
  std::map<int, Var> inputs_;
  std::vector<std::function<void()>> steps_;
};

}  // namespace kernelserve::backward
