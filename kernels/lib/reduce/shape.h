// Which elements of a tensor are reduced together.
#pragma once

#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/lib/axis.h"

namespace kernelserve::reduction {

inline constexpr int kMaxThreads = 512;  // In a block of any GPU kernel.
// The longest row that one block holds in registers.
inline constexpr int kMaxRowInRegisters = 16'384;

// The neighbouring axes from `first` to before `end`.
struct Axes {
  int first = 0;
  int end = 0;

  Shape RemovedFrom(Shape shape) const {
    shape.erase(shape.begin() + first, shape.begin() + end);
    return shape;
  }
};

// A tensor as [outer, length, inner]. A row is the `length` values of one outer and one inner
// index. It is contiguous when inner is 1, and otherwise runs down a column.
struct ReduceShape {
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
  // Row i is reduced into result i % results. Only batch_norm has fewer results than rows: each
  // channel has a row in every image.
  int64_t results = outer * inner;

  static ReduceShape Of(const Shape& shape, Axes axes) {
    const AxisView view = AxisView::Of(shape, axes.first, axes.end);
    return {view.outer, view.length, view.inner};
  }

  KS_HOST_DEVICE bool contiguous() const { return inner == 1; }
  bool fits_in_registers() const { return contiguous() && length <= kMaxRowInRegisters; }
  KS_HOST_DEVICE int64_t rows() const { return outer * inner; }
  KS_HOST_DEVICE int64_t elements() const { return rows() * length; }
  KS_HOST_DEVICE int64_t rows_per_result() const { return results == 0 ? 0 : rows() / results; }
  // The size of the axis along which elements are neighbours in memory.
  KS_HOST_DEVICE int64_t width() const { return contiguous() ? length : inner; }

  KS_HOST_DEVICE int64_t Index(int64_t row, int64_t position = 0) const {
    return (row / inner * length + position) * inner + row % inner;
  }

  // Where the partial result of one split of a row goes, so that those of a result are neighbours.
  KS_HOST_DEVICE int64_t PartialIndex(int64_t row, int64_t splits, int64_t split) const {
    if (results == rows()) return row * splits + split;
    return (row % results * rows_per_result() + row / results) * splits + split;
  }
};

// Along the attribute `axis`, or along all axes without it. As in PyTorch, a scalar has an axis 0
// or -1.
inline Result<Axes> ReducedAxes(const Problem& problem) {
  const int rank = problem.input(0).rank();
  if (!problem.has_attr("axis")) return Axes{0, rank};
  if (const int64_t axis = problem.GetInt("axis"); rank == 0 && (axis == 0 || axis == -1)) {
    return Axes{0, 0};
  }
  KS_ASSIGN_OR_RETURN(const int axis, AxisOf(problem, "axis"));
  return Axes{axis, axis + 1};
}

inline ReduceShape ShapeAlongAxis(const Problem& problem) {
  return ReduceShape::Of(problem.input(0).shape, *ReducedAxes(problem));
}

}  // namespace kernelserve::reduction
