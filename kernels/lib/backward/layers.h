// The layers that sublayers are made of, each with its gradients. They work on matrices with a row
// for each token, and add the gradients of their weights into the output d_weights.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/lib/backward/sequence.h"

namespace kernelserve::backward {

// Zeroes d_weights. False if x is empty, when there is no more to do.
bool StartSublayer(Sequence& s);

// An input's part of d_weights, as one row. Absent if the input is, or is -1.
Tensor GradientOf(const Sequence& s, int input);

// The input `dropout`, which may be absent, along the axes [1,B,N,N] by C of x.
Tensor DropoutOf(const Sequence& s);
// The gradient of the update, as a matrix: d_out itself, or a Buffer of `dtype` after dropout.
Tensor UpdateGradient(Sequence& s, DType dtype);

// The inputs that hold a layer's weight and its bias, which may be absent or -1.
struct Parameters {
  int weight = -1;
  int bias = -1;
};

// Linear layers on the same input, as one. Its outputs lie side by side.
class Linear {
 public:
  // Copies the weights, in the dtype that is multiplied.
  Linear(Sequence& s, DType product, std::vector<Parameters> layers);

  // Every argument is a Buffer in the dtype that is multiplied.
  Tensor Forward(const Tensor& x) const;
  Tensor InputGradient(const Tensor& d_out, DType dtype) const;
  void AddWeightGradients(const Tensor& x, const Tensor& d_out) const;

 private:
  void AddProducts(const Tensor& x, const Tensor& d_out) const;

  Sequence& s_;
  std::vector<Parameters> layers_;
  Tensor weight_;
  Tensor bias_;
};

// A LayerNorm whose bias is the input after its weight. Without a weight, it changes nothing.
class LayerNorm {
 public:
  LayerNorm(Sequence& s, int weight) : s_(s), weight_(weight) {}

  // A matrix, whatever the axes of x.
  Tensor Forward(const Tensor& x, DType dtype) const;
  // Writes dx, to which it adds `d_sum` if that is present.
  void Backward(const Tensor& x, const Tensor& d_out, const Tensor& dx,
                const Tensor& d_sum = {}) const;

 private:
  Sequence& s_;
  int weight_;
};

// Runs `norm`, whose `parts` and scratch memory it fills in. Its d_weight and d_bias are single
// rows, which get the whole sums, or have them added.
void RunNormBackward(Sequence& s, NormBackward norm, bool accumulate);

}  // namespace kernelserve::backward
