// What of gemm's work cuBLASLt can do.
#pragma once

#include <optional>

#include "kernels/lib/cublaslt/matmul.h"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {

// How the library can do the whole epilogue, if it can. Its activations are left alone, as they
// approximate and drop NaN; so is an alpha of 0, with which it skips the GEMM and its NaN.
std::optional<LtAddend> FusedAddend(const Params& params);

}  // namespace kernelserve::gemm
