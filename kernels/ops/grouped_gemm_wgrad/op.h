// grouped_gemm_wgrad: out[g] = d_outᵀ·x over expert g's rows.
#pragma once

#include "kernels/lib/grouped/params.h"

namespace kernelserve::wgrad {

enum Input : uint8_t { kX, kDOut, kSplitSizes };

// Those of the forward GEMM: x is [rows,k], d_out is [rows,n] and the output [groups,n,k].
inline grouped::Params ParamsOf(const Problem& problem) {
  const TensorSpec& out = problem.output(0);
  return {.groups = out.dim(0),
          .rows = problem.input(kX).dim(0),
          .n = out.dim(1),
          .k = out.dim(2),
          .dtype = problem.input(kX).dtype,
          .out_dtype = out.dtype,
          .index_dtype = problem.input(kSplitSizes).dtype};
}

}  // namespace kernelserve::wgrad
