// grouped_gemm: each expert's rows of x times that expert's wᵀ, as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/lib/grouped/params.h"

namespace kernelserve::grouped_gemm {

enum Input : uint8_t { kX, kW, kSplitSizes };

using grouped::Params;

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::grouped_gemm
