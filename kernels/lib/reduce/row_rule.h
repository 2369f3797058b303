#pragma once

#include "kernels/core/op.h"
#include "kernels/lib/reduce/shape.h"

namespace kernelserve::reduction {

// For an operator that reduces x along ReducedAxes.
inline RowRule RowsBesideAxis() {
  const auto holds = [](const Problem& problem) {
    const Result<Axes> axes = ReducedAxes(problem);
    return axes.ok() && axes->first > 0;
  };
  return {{"x"}, holds, "an 'axis' other than the first"};
}

}  // namespace kernelserve::reduction
