// The passes of triangle_attention_block that end one sublayer and go on to the next, with the
// pairs in registers. They take the usual widths only.
#pragma once

#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/lib/tensor_ref.h"
#include "kernels/ops/triangle_attention/sm90/passes.h"

namespace kernelserve::triangle_attention {

inline constexpr int kFusedChannels = 128;
inline constexpr int kFusedHeads = 4;  // Of 32.
inline constexpr int kMaxBiasHeads = 16;

struct FusedSublayer {
  TensorRef norm_weight, norm_bias;
  const void* packed;
};

// Some whole batch entries, with at most 2^24 pairs in all.
struct FusedPairs {
  DType dtype;
  int batches, n;
  float eps;
  const void* x;
  void* out;  // May be x.
  Intermediates buffers;
};

// Adds the starting node's update, and writes the ending node's q, k, v and bias.
Status TurnNodes(Stream* stream, int processors, const FusedPairs& pairs,
                 const FusedSublayer& starting, const FusedSublayer& ending);

struct BlockEnd {
  FusedSublayer ending, transition;
  int inner;       // The transition's.
  TensorRef mask;  // The transition's, at the first of the pairs. May be absent.
  // Of pair_bias. Without `bias`, the others are not read.
  TensorRef bias_norm_weight = {}, bias_norm_bias = {}, bias_weight = {};
  int bias_heads = 0;
  void* bias = nullptr;
};

// Adds the ending node's update and the transition's, and writes the result's pair bias.
Status EndBlock(Stream* stream, int processors, const FusedPairs& pairs, const BlockEnd& end);

}  // namespace kernelserve::triangle_attention
