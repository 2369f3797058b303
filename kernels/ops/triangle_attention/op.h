// AlphaFold's triangle attention: the whole sublayer, and its core without norm and projections.
// docs/operators/pairformer.md has the contract.
#pragma once

#include <cstdint>

#include "kernels/lib/pairformer/schema.h"

namespace kernelserve::triangle_attention {

using Input = pairformer::AttentionInput;
using enum pairformer::AttentionInput;

// The ending node is the starting node on the transposes of x, the mask and the result.
struct Params : pairformer::Options {
  int64_t batch = 0;  // 1 for an x of rank 3.
  int64_t n = 0;
  int64_t channels = 0;
  int64_t heads = 0;
  int64_t head_size = 0;
  bool ending = false;
  // The bias of a query and a key is projected from x[key,query], and not from x[query,key].
  bool transposed_bias = false;
};

Params ParamsOf(const Problem& problem);

enum CoreInput : uint8_t { kCoreQ, kCoreK, kCoreV, kCoreBias, kCoreMask };

// q is [batch,rows,heads,queries,head_size]. Kernels see no size of 0.
struct CoreParams {
  int64_t batch = 0;
  int64_t rows = 0;
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t head_size = 0;
  float scale = 0;            // Positive.
  DType dtype = DType::kF32;  // Of q, k, v and the result.
};

CoreParams CoreParamsOf(const Problem& problem);

}  // namespace kernelserve::triangle_attention
