#pragma once

#include <limits>
#include <string_view>

#include "kernels/core/op.h"

namespace kernelserve {

// The attribute of a norm that keeps it from dividing by zero.
inline AttrDef EpsAttr(double usual) {
  return {"eps", AttrType::kFloat, usual, "Added under the root."};
}

// Passes when the attribute is absent.
inline Status ExpectNonNegativeF32(const Problem& problem, std::string_view attr) {
  const double value = problem.has_attr(attr) ? problem.GetFloat(attr) : 0;
  if (value >= 0 && value <= std::numeric_limits<float>::max()) return {};
  return InvalidArgument("attribute '", attr, "' is ", value, "; expected a finite f32, 0 or more");
}

}  // namespace kernelserve
