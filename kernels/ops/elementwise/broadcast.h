// How an elementwise operator on up to three broadcast inputs walks its tensors.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/core/op.h"

namespace kernelserve::elementwise {

// Axes of size 1 are dropped and neighbours that broadcast alike are merged, so inputs of one
// shape have one axis. The innermost axis comes first, and its strides are 0 or 1.
struct BroadcastLayout {
  struct Offsets {
    int64_t a = 0;
    int64_t b = 0;
    int64_t c = 0;
  };
  struct Axis {
    int64_t size = 1;
    Offsets stride = {1, 1};
  };

  Axis axes[kMaxRank];  // NOLINT(modernize-avoid-c-arrays): also device code.
  int rank = 1;
  int64_t elements = 0;
  DType dtype = DType::kF32;  // Of the first input.
  DType out_dtype = DType::kF32;

  bool same_shape() const { return rank == 1 && axes[0].stride.a == 1 && axes[0].stride.b == 1; }

  // Where the inputs of an element of the output are. With a `first_axis` of 1 that is the first
  // element of row number `index`.
  KS_HOST_DEVICE Offsets Locate(int64_t index, int first_axis = 0) const {
    Offsets at;
    for (int i = first_axis; i < kMaxRank && i < rank; ++i) {
      const int64_t outer = i + 1 < rank ? index / axes[i].size : 0;
      const int64_t along = index - outer * axes[i].size;
      at.a += along * axes[i].stride.a;
      at.b += along * axes[i].stride.b;
      at.c += along * axes[i].stride.c;
      index = outer;
    }
    return at;
  }
};

// For every input, and output 0.
BroadcastLayout BroadcastLayoutOf(const Problem& problem);

}  // namespace kernelserve::elementwise
