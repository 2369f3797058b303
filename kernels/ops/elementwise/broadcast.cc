#include "kernels/ops/elementwise/broadcast.h"

#include <algorithm>

#include "kernels/core/shape_checks.h"

namespace kernelserve::elementwise {

BroadcastLayout BroadcastLayoutOf(const Problem& problem) {
  const TensorSpec& out = problem.output(0);
  const Shape a = BroadcastStrides(problem.input(0).shape, out.shape);
  const Shape b = BroadcastStrides(problem.input(1).shape, out.shape);
  const Shape c = problem.inputs.size() > 2 ? BroadcastStrides(problem.input(2).shape, out.shape)
                                            : Shape(out.rank(), 0);
  BroadcastLayout layout = {
      .elements = out.elements(), .dtype = problem.input(0).dtype, .out_dtype = out.dtype};
  int count = 0;
  for (int axis = out.rank() - 1; axis >= 0; --axis) {
    if (out.dim(axis) == 1) continue;
    BroadcastLayout::Axis& inner = layout.axes[std::max(count - 1, 0)];
    if (count > 0 && a[axis] == inner.stride.a * inner.size &&
        b[axis] == inner.stride.b * inner.size && c[axis] == inner.stride.c * inner.size) {
      inner.size *= out.dim(axis);
    } else {
      layout.axes[count++] = {out.dim(axis), {a[axis], b[axis], c[axis]}};
    }
  }
  layout.rank = std::max(count, 1);
  return layout;
}

}  // namespace kernelserve::elementwise
