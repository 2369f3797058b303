#include "kernels/ops/add/reference.h"

#include "kernels/backends/cpu/parallel.h"
#include "kernels/harness/host_call.h"
#include "kernels/ops/add/op.h"

namespace kernelserve::add {

double Operand(const ReferenceRequest& request, int input, int64_t index) {
  const TensorSpec& in = request.problem.input(input);
  const TensorSpec& out = request.problem.output(kOut);
  int64_t offset = 0;
  int64_t stride = 1;
  for (int axis = -1; axis >= -in.rank(); --axis) {
    if (in.dim(axis) != 1) offset += index % out.dim(axis) * stride;
    index /= out.dim(axis);
    stride *= in.dim(axis);
  }
  return request.Load(input, offset);
}

std::vector<double> Reference(const ReferenceRequest& request) {
  const int64_t length = RowLength(request.problem.output(kOut));
  std::vector<double> sums(request.rows.size() * length);
  ParallelRanges(std::ssize(sums), 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t index = request.rows[i / length] * length + i % length;
      sums[i] = Operand(request, kA, index) + Operand(request, kB, index);
    }
  });
  return sums;
}

}  // namespace kernelserve::add
