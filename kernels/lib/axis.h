// Attributes that name an axis.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/op.h"

namespace kernelserve {

// The axis of the first input, from 0. A negative attribute counts from the end.
inline Result<int> AxisOf(const Problem& problem, const char* attr) {
  const TensorSpec& x = problem.input(0);
  const int64_t axis = problem.GetInt(attr);
  if (axis >= -x.rank() && axis < x.rank())
    return static_cast<int>(axis < 0 ? axis + x.rank() : axis);
  return InvalidArgument("attribute '", attr, "' is ", axis, "; expected one of the ", x.rank(),
                         " axes of '", problem.op->inputs[0].name, "', which is ", x);
}

// A tensor as [outer, length, inner], where the axes from `first` to before `end` make the length.
struct AxisView {
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;

  static AxisView Of(std::span<const int64_t> shape, int first, int end) {
    return {Product(shape.first(first)), Product(shape.subspan(first, end - first)),
            Product(shape.subspan(end))};
  }
};

}  // namespace kernelserve
