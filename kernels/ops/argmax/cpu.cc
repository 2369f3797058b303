#include "kernels/lib/select/cpu.h"

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/lib/reduce/shape.h"

namespace kernelserve::argmax {
namespace {

uint64_t GreatestKey(const reduction::ReduceShape& shape, const void* x, DType dtype, int64_t row) {
  const int64_t first = shape.Index(row);
  uint64_t greatest = 0;
  const auto meet = [&](uint64_t key) { greatest = std::max(greatest, key); };
  if (shape.contiguous()) {
    selection::ForEachKey(x, dtype, first, shape.length, meet);
    return greatest;
  }
  for (int64_t i = 0; i < shape.length; ++i) {
    meet(selection::RankKey(static_cast<float>(LoadElement(x, dtype, first + i * shape.inner)), i));
  }
  return greatest;
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  constexpr double kSecondsPerElement = 2e-8;
  const reduction::ReduceShape shape = reduction::ShapeAlongAxis(problem);
  const DType dtype = problem.input(0).dtype;
  const DType out_dtype = problem.output(0).dtype;
  const auto run = [=](const LaunchArgs& args) {
    ParallelRanges(shape.rows(), CeilDiv(1 << 16, shape.length), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        selection::StoreIndex(args.outputs[0], out_dtype, row,
                              GreatestKey(shape, args.inputs[0], dtype, row));
      }
    });
  };
  const int64_t per_thread = CeilDiv(shape.rows(), device.processors) * shape.length;
  return Plan{.estimated_seconds = static_cast<double>(per_thread) * kSecondsPerElement,
              .launch = OnCpuStream(run)};
}

const bool kRegistered = RegisterCpuKernel("argmax", "Threaded over rows.", PlanCpu);

}  // namespace
}  // namespace kernelserve::argmax
