// Hopper's kernels of gemm and grouped_gemm for quantised weights.
#pragma once

#include <string>

#include "kernels/lib/quantized/gemm.h"

namespace kernelserve::sm90::gemm {

// These are like quantized::RegisterDequantizing.

// OP.sm90_fp8, which multiplies on the FP8 tensor cores.
bool RegisterFp8(const std::string& op, int scales, quantized::Gemm (*describe)(const Problem&));

// OP.sm90_dequantize, which dequantises in the registers and multiplies in bf16.
bool RegisterDequantizing(const std::string& op, int scales,
                          quantized::Gemm (*describe)(const Problem&));

}  // namespace kernelserve::sm90::gemm
