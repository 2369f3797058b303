// What the schemas of the Pairformer's sublayers share.
#pragma once

#include <vector>

#include "kernels/core/op.h"

namespace kernelserve::pairformer {

inline constexpr int64_t kMaxHeadSize = 512;

// The first inputs of both attention sublayers. Every weight has a floating dtype of its own.
enum AttentionInput : uint8_t {
  kX,
  kMask,
  kNormWeight,
  kNormBias,
  kQWeight,
  kKWeight,
  kVWeight,
  kGateWeight,
  kToOutWeight,
  kBiasWeight,
  kAttentionInputs,
};

// The options of every sublayer. Its first input is what it normalises.
struct Options {
  DType dtype = DType::kF32;    // Of the first input.
  DType product = DType::kF32;  // Of the factors of every matrix product.
  float eps = 0;
  bool residual = false;
};

Options OptionsOf(const Problem& problem);

// `own`, followed by eps and precision.
std::vector<AttrDef> WithNormAttrs(std::vector<AttrDef> own);
AttrDef ResidualAttr();

// Checks that `input` is [B,N,N,C] or [N,N,C].
Status ExpectPairs(const Problem& problem, int input);
// Checks eps, and the weight and the bias after it of a LayerNorm over the last axis of `x`.
Status ExpectNorm(const Problem& problem, int weight, int x);
// Checks the weights [H*D,C] of q, k, v and the gate, and the weight [C,H*D] that follows them.
Status ExpectHeads(const Problem& problem, int q_weight, int64_t heads);

// A shape without its last `axes`.
inline Shape Leading(const TensorSpec& spec, int axes = 1) {
  return {spec.shape.begin(), spec.shape.end() - axes};
}

}  // namespace kernelserve::pairformer
