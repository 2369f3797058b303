// The launches that PairLayers is made of.
#pragma once

#include <cstdint>

#include "kernels/lib/backward/primitives.h"

namespace kernelserve::backward::hopper {

inline constexpr int kWidth = 128;  // Of x, and of each set of features.
inline constexpr int kTilePairs = 64;

// The order of the pairs in the intermediate results: [batch,padded_rows,padded_columns].
struct PairGrid {
  int64_t batch = 1;
  int64_t rows = 1;
  int64_t columns = 0;
  int64_t padded_rows = rows;
  int64_t padded_columns = columns;
  bool transposed = false;  // x is [batch,columns,rows,C].

  int64_t pairs() const { return batch * padded_rows * padded_columns; }
  int64_t tiles() const { return CeilDiv(pairs(), kTilePairs); }
};

// There is one for every place in every tile. Padding has zeros, and a source of -1.
struct alignas(16) PairNote {
  float rstd;
  float mask;
  int source;  // Its row of x.
};

struct StandardizeArgs {
  PairGrid grid;
  TensorRef x, mask, d_out;
  Strided dropout;  // Along the axes [1,B,N,N] of x.
  float eps;
  void* standard;
  void* d_update;  // Optional.
  PairNote* notes;
};

Status Standardize(const StandardizeArgs& args, Stream* stream);

// Rows of kWidth weights. All else is optional.
struct FoldedMatrix {
  TensorRef weight, bias, norm_weight, norm_bias;
  int rows = 0;
  bool permuted = false;  // It reads the standardised x.
};

struct FoldArgs {
  static constexpr int kMostMatrices = 6;

  FoldedMatrix matrices[kMostMatrices];
  int rows;  // Of them all.
  void* weights;
  float* biases;
};

Status Fold(const FoldArgs& args, Stream* stream);

// Where the gradients of some rows of a FoldedMatrix go.
struct UnfoldedMatrix : FoldedMatrix {
  float* d_weight = nullptr;
  float* d_bias = nullptr;      // Optional.
  float* norm_terms = nullptr;  // [rows,2*kWidth]
};

// The gradients of one matrix, or two of kWidth rows, in parts that are yet to be summed.
struct UnfoldArgs {
  UnfoldedMatrix matrices[2];
  const float* d_weights;  // [parts,rows of both,kWidth]
  const float* d_biases;   // [parts,rows of both]; optional.
  int parts;
};

Status Unfold(const UnfoldArgs& args, Stream* stream);

// Two folded matrices of kWidth rows: a value's, and its gate's logit's.
struct LinearPair {
  const void* weights[2];
  const float* biases[2];
};

// What lies between a LinearPair and the gradient that it is given. Planes are [kWidth,pairs], and
// the other tensors are [pairs,kWidth].
enum class Between : uint8_t {
  kNothing,     // `gradient` is the value's, and `other` the logit's.
  kSwiglu,      // mask * value * silu(logit), which is written to `other`.
  kPlanes,      // mask * value * sigmoid(logit), whose gradient is planes.
  kOutputGate,  // value * sigmoid(logit). The value reads the LayerNorm of the planes `other`,
                // which are replaced by their gradient. It must be the first call, and not the
                // last.
};

struct LinearTensors {
  Between between;
  Tensor gradient;
  Tensor other = {};
  // With kNothing: the folded weights of one more layer, of up to 8 rows, and optionally its
  // gradient, [rows,pairs].
  Tensor extra_weights = {};
  Tensor d_extra = {};
};

struct LinearBackwardArgs {
  LinearTensors tensors;
  LinearPair pair;
  Tensor standard;
  const PairNote* notes;
  float eps;
  // The gradient of the standardised x so far, in the kernel's own layout. It is read if `adds`.
  void* d_standard;
  bool adds;
  // If dx is present, it is written in place of d_standard.
  TensorRef dx, residual;
  // As in UnfoldArgs, with a part for each block.
  float* d_weights;
  float* d_biases;
  int blocks;
};

Status LinearBackward(const LinearBackwardArgs& args, Stream* stream);

struct ProjectArgs {
  LinearPair pairs[2];
  Tensor planes[2];
  Tensor standard;
  const PairNote* notes;
  int processors;
};

Status ProjectPlanes(const ProjectArgs& args, Stream* stream);

}  // namespace kernelserve::backward::hopper
