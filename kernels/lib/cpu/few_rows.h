// Products of a few bf16 rows with a large matrix, as in decoding. BLAS and oneDNN would first copy
// the matrix into panels, which takes longer than the sums. This reads it once, where it lies.
#pragma once

#include <cstdint>

#include "kernels/lib/cpu/bf16_product.h"

namespace kernelserve {

// Whether MultiplyFewRows takes the product, and is then the fastest way.
bool HasFewRows(const Bf16Product& product);

// As Multiply. Every product and sum is in f32.
void MultiplyFewRows(const Bf16Product& product);

}  // namespace kernelserve
