// How gemm.sm90 chooses its tiling, and when it leaves a problem to cuBLASLt.
#pragma once

#include <string>
#include <vector>

#include "kernels/lib/sm90/gemm/tiling.h"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::sm90::gemm {

namespace op = kernelserve::gemm;

inline ProblemShape ShapeOf(const op::Params& params) {
  return {params.batch,         params.m,       params.n,      params.k,
          SizeOf(params.dtype), params.trans_a, params.trans_b};
}

// For Kernel::configs.
std::vector<std::string> TilingNames();

// The tiling that options.config names, or else the fastest by the model. The layouts of f32
// operands may overrule a name's `swapped`.
Tiling ChooseTiling(const op::Params& params, const Capacity& device, const PlanOptions& options);

// Whether the problem is of a kind on which this kernel matches or beats cuBLASLt.
bool RivalsLibrary(const op::Params& params, int processors);

}  // namespace kernelserve::sm90::gemm
