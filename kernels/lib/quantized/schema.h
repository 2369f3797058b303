// For the schemas of operators whose weights may be quantised, with their scales in another input.
#pragma once

#include <vector>

#include "kernels/core/kernel.h"
#include "kernels/lib/quantized/format.h"

namespace kernelserve::quantized {

std::vector<DType> WeightDTypes();
std::vector<DType> ScaleDTypes();
// `precision`, for an operator that has no other use for it.
AttrDef PrecisionAttr();

// Input `scales` must be present.
Format FormatOf(const Problem& problem, int scales);
bool HasFp8(const Problem& problem, int scales);

// Whether `precision` asks for the activations in FP8.
bool RoundsActivations(const Problem& problem);
Status CheckPrecision(const Problem& problem, int scales);

// Checks both inputs, and gives the problem with floating weights in their place: of `rank` axes,
// and in the dtype of input 0. Weights without scales stay as they are.
Result<Problem> Dequantized(Problem problem, int weights, int scales, int rank);

// The bytes that the weights and their scales take.
double StoredBytes(const Problem& problem, int weights, int scales);

// For a kernel that reads floating weights only.
inline Status DeclineIfGiven(const Problem& problem, int scales) {
  return problem.has_input(scales) ? Decline("it takes no quantised weights") : Status();
}

}  // namespace kernelserve::quantized
