#pragma once

#include "kernels/lib/reduce/shape.h"

namespace kernelserve::reduction::norm {

// The axes of x that the weight has, or would have.
Result<Axes> WeightAxes(const Problem& problem);

// The attribute of layer_norm and rms_norm that sets them.
inline AttrDef AxisAttr() {
  return {"axis", AttrType::kInt, std::nullopt,
          "The first normalised axis. By default that of weight, or else the last."};
}

inline constexpr double kLayerNormEps = 1e-5;
inline constexpr double kRmsNormEps = 0x1p-23;

}  // namespace kernelserve::reduction::norm
