#include "kernels/core/shape_checks.h"

#include <algorithm>

namespace kernelserve {

Status BadInput(const Problem& problem, int input, std::string_view expected) {
  return InvalidArgument("input '", problem.op->inputs[input].name, "' is ", problem.input(input),
                         "; expected ", expected);
}

Status ExpectRank(const Problem& problem, int input, int rank, std::string_view meaning) {
  if (!problem.has_input(input) || problem.input(input).rank() == rank) return {};
  return BadInput(problem, input, StrCat("rank ", rank, ", ", meaning));
}

Status ExpectShape(const Problem& problem, int input, const Shape& shape,
                   std::string_view meaning) {
  if (!problem.has_input(input) || problem.input(input).shape == shape) return {};
  return BadInput(problem, input, StrCat("shape ", meaning, " = ", ShapeToString(shape)));
}

Status ExpectSameDType(const Problem& problem, int input, int like) {
  const DType dtype = problem.input(like).dtype;
  if (!problem.has_input(input) || problem.input(input).dtype == dtype) return {};
  return BadInput(problem, input,
                  StrCat("dtype ", dtype, ", as '", problem.op->inputs[like].name, "' has"));
}

Status ExpectBroadcastsTo(const Problem& problem, int input, const Shape& shape,
                          std::string_view meaning) {
  if (!problem.has_input(input) || BroadcastShapes(problem.input(input).shape, shape) == shape) {
    return {};
  }
  return BadInput(problem, input,
                  StrCat("a shape that broadcasts to ", meaning, " = ", ShapeToString(shape)));
}

std::optional<Shape> BroadcastShapes(std::span<const int64_t> a, std::span<const int64_t> b) {
  if (a.size() < b.size()) std::swap(a, b);
  Shape shape(a.begin(), a.end());
  const size_t lead = a.size() - b.size();
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = shape[lead + i];
    if (size == 1) {
      size = b[i];
    } else if (b[i] != 1 && b[i] != size) {
      return std::nullopt;
    }
  }
  return shape;
}

Shape BroadcastStrides(std::span<const int64_t> from, std::span<const int64_t> to) {
  Shape strides(to.size(), 0);
  int64_t stride = 1;
  for (size_t back = 1; back <= from.size(); ++back) {
    const int64_t size = from[from.size() - back];
    if (size != 1) strides[to.size() - back] = stride;
    stride *= size;
  }
  return strides;
}

}  // namespace kernelserve
