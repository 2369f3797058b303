// grouped_gemm: each expert's rows of x times that expert's wᵀ, as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/lib/grouped/params.h"
#include "kernels/lib/quantized/gemm.h"
#include "kernels/lib/quantized/schema.h"

namespace kernelserve::grouped_gemm {

enum Input : uint8_t { kX, kW, kSplitSizes, kWScale };

using grouped::Params;

// Params describe w as floating. A kernel must decline w_scale, or go by QuantizedOf.
Params ParamsOf(const Problem& problem);
quantized::Gemm QuantizedOf(const Problem& problem);

}  // namespace kernelserve::grouped_gemm
