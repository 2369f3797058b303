// gemm's reference, and the pieces that the references of other products share with it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/harness/reference_tools.h"

namespace kernelserve::gemm {

std::vector<double> Reference(const ReferenceRequest& request);

// Σ left[l] * right(l), from first to last.
template <typename Right>
double Dot(Arithmetic arithmetic, std::span<const double> left, const Right& right) {
  double sum = 0;
  for (int64_t l = 0; l < std::ssize(left); ++l) {
    sum += left[l] * right(l);
    if (arithmetic == Arithmetic::kPlain) sum = static_cast<float>(sum);
  }
  return sum;
}

// x times each row of one matrix in block-scaled FP8 or MXFP4, under the attribute `precision`.
void MultiplyQuantized(const ReferenceRequest& request, int weights, int scale, int64_t matrix,
                       const std::vector<double>& x, std::span<double> out);

// `activation` is a name of gemm's attribute.
double Activated(const std::string& activation, double x);

// A step's result as the plain computation stores it: in the inputs' dtype, or in f32 when an
// f32 output was asked for, which is then held to f32's accuracy.
double Stored(const ReferenceRequest& request, double value);

}  // namespace kernelserve::gemm
