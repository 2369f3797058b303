// The references of the MXFP8 operators.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/harness/suite.h"

namespace kernelserve::mxfp8 {

std::vector<double> QuantizeReference(const ReferenceRequest& request);
std::vector<double> DequantizeReference(const ReferenceRequest& request);
std::vector<double> GemmReference(const ReferenceRequest& request);

// Row `row` of an input that is a stack of matrices of `matrix_rows` rows. The input is either
// floating, or MXFP8 with its scales in input `scale`.
std::vector<double> ReadRow(const ReferenceRequest& request, int input, int scale,
                            int64_t matrix_rows, int64_t row);

}  // namespace kernelserve::mxfp8
