// The references of the MXFP8 operators.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::mxfp8 {

std::vector<double> QuantizeReference(const ReferenceRequest& request);
std::vector<double> DequantizeReference(const ReferenceRequest& request);
std::vector<double> ProductReference(const ReferenceRequest& request);

// Row `row` of an input that is a stack of matrices of `matrix_rows` rows. The input is either
// floating, or MXFP8 with its scales in input `scale`.
std::vector<double> ReadRow(const ReferenceRequest& request, int input, int scale,
                            int64_t matrix_rows, int64_t row);

// The block, counted in the order of the elements, whose scale is byte `index` of the blocked
// scales of [...,matrix_rows,k]. Nothing for padding.
std::optional<int64_t> BlockAtByte(int64_t index, int64_t matrix_rows, int64_t k);

}  // namespace kernelserve::mxfp8
