// What gemm does with a finished sum, for every GPU kernel.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/ops/gemm/activation.h"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {

struct Pointers {
  const void* a;
  const void* b;
  const void* c;
  const void* c_index;
  const void* y;
  void* out;
  ErrorWord* error;
};

inline Pointers PointersOf(const LaunchArgs& args) {
  return {args.inputs[kA], args.inputs[kB], args.inputs[kC], args.inputs[kCIndex],
          args.inputs[kY], args.outputs[0], args.error};
}

// Reports a bad entry of c_index. Every thread of one block calls it, even for an empty output.
__device__ inline void CheckCIndex(const Params& params, const Pointers& pointers) {
  if (!params.has_c_index) return;
  for (int64_t batch = threadIdx.x; batch < params.batch; batch += blockDim.x) {
    const int64_t entry = LoadIndex(pointers.c_index, params.index_dtype, batch);
    if (entry < 0 || entry >= params.c_entries) {
      gpu::ReportError(pointers.error, kBadCIndex, batch, entry);
      return;
    }
  }
}

// Where one batch's c and y start.
struct EpilogueOffsets {
  int64_t c;  // Negative when there is nothing to add, as after a bad entry of c_index.
  int64_t y;
};

__device__ inline EpilogueOffsets OffsetsOf(const Params& params, const Pointers& pointers,
                                            int64_t batch) {
  EpilogueOffsets offsets = {-1, params.has_y ? params.BatchOffset(params.y, batch) : 0};
  if (params.has_c && params.has_c_index) {
    const int64_t entry = LoadIndex(pointers.c_index, params.index_dtype, batch);
    if (entry >= 0 && entry < params.c_entries) offsets.c = entry * params.c_entry_stride;
  } else if (params.has_c) {
    offsets.c = params.BatchOffset(params.c, batch);
  }
  return offsets;
}

// The output at (row, column), which must lie inside [m,n], from the sum there.
__device__ inline float Finish(const Params& params, const Pointers& pointers,
                               const EpilogueOffsets& offsets, int64_t row, int64_t column,
                               float sum) {
  float x = params.alpha * sum;
  if (offsets.c >= 0) {
    const int64_t index = offsets.c + row * params.c.row + column * params.c.column;
    x += params.beta * gpu::LoadFloat(pointers.c, params.c_dtype, index);
  }
  x = Activate(params.activation, x);
  if (params.has_y) {
    const int64_t index = offsets.y + row * params.y.row + column * params.y.column;
    x *= 1 + gpu::LoadFloat(pointers.y, params.y_dtype, index);
  }
  return x;
}

}  // namespace kernelserve::gemm
