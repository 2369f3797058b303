// sum, mean and max, as their kernels see them.
#pragma once

#include "kernels/lib/reduce/shape.h"

namespace kernelserve::reduction::reduce {

// What each result is divided by.
inline float DivisorOf(const Problem& problem) {
  return problem.op->name == "mean" ? static_cast<float>(ShapeAlongAxis(problem).length) : 1;
}

}  // namespace kernelserve::reduction::reduce
