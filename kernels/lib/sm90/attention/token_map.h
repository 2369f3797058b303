// Describes q, k, v and their gradients to TMA, and says which sizes that allows.
#pragma once

#include <cstdint>

#include "kernels/lib/attention/params.h"
#include "kernels/lib/sm90/tensor_map.h"

namespace kernelserve::attention::fmha {

inline constexpr int kWarpgroupRows = 64;  // The queries of one consumer warpgroup.
inline constexpr int kChunkColumns = 64;   // The channels in one row of a swizzled tile.

// Positions and task numbers are 32-bit, with room to add a tile or a grid.
inline constexpr int64_t kMaxCount = int64_t{1} << 30;

// Declines f32, and a call of attention that is empty or too large.
Status CheckSizes(const Problem& problem, const Params& p);

// A view of q, k or v from which TMA loads `box` tokens at a time, of which any number at the end
// can be replaced by zeros. See MakeTokenMap.
struct TokenMap {
  static constexpr int kFar = 1 << 30;

  CUtensorMap map;
  int box;
  int outer_planes;  // Sequences or pages share the last axis with heads; each takes this many.
};

struct TokenAxes {
  int channels;
  int64_t tokens;
  int64_t heads;
  int64_t outer;
  Strides strides;
};

Result<TokenMap> MakeTokenMap(const void* data, DType dtype, const TokenAxes& axes, int box);

}  // namespace kernelserve::attention::fmha
