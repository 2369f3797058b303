// Each thread takes runs of up to 16 bytes, which never cross the end of the innermost axis.
#include <bit>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/id_check.cuh"
#include "kernels/ops/elementwise/exact.h"
#include "kernels/ops/elementwise/gpu.h"

namespace kernelserve::elementwise {
namespace exact {
namespace {

constexpr int kThreads = 256;

using gpu::Vector;

constexpr int RunLength(int size) { return size == 1 ? 8 : 16 / size; }

// A run stays in whole words until it is used, so that the loads of all operands are in flight
// together.
template <typename T, int kRun>
struct Run {
  using Elements = Vector<T, kRun>;
  using Word = std::conditional_t<sizeof(Elements) == 2, uint16_t, uint32_t>;
  using Words = Vector<Word, sizeof(Elements) / sizeof(Word)>;
  Words words = {};

  // A stride of 0 repeats one element.
  __device__ void Load(const void* data, int64_t first, int64_t stride, int count) {
    const T* at = static_cast<const T*>(data) + first;
    if (stride != 0 && count == kRun && first % kRun == 0) {
      words = *reinterpret_cast<const Words*>(at);
      return;
    }
    Elements elements;
    const int last = stride == 0 ? 0 : count - 1;
#pragma unroll
    for (int i = 0; i < kRun; ++i) elements.values[i] = i > last ? elements.values[0] : at[i];
    words = std::bit_cast<Words>(elements);
  }

  __device__ T operator[](int i) const { return std::bit_cast<Elements>(words).values[i]; }

  template <typename Element>
  __device__ static void Store(void* data, int64_t first, int count, const Element& element) {
    Elements elements;
#pragma unroll
    for (int i = 0; i < kRun; ++i) elements.values[i] = static_cast<T>(element(i));
    T* at = static_cast<T*>(data) + first;
    if (count == kRun && first % kRun == 0) {
      *reinterpret_cast<Words*>(at) = std::bit_cast<Words>(elements);
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) at[i] = elements.values[i];
    }
  }
};

// T holds the bits of the operands, but for where's condition.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    ExactKernel(const Exact e, int64_t runs, const void* first, const void* second,
                const void* third, void* out, ErrorWord* error) {
  constexpr int kRun = RunLength(sizeof(T));
  using Values = Run<T, kRun>;
  using Flags = Run<uint8_t, kRun>;
  gpu::PdlBegin();
  const int64_t width = e.layout.axes[0].size;
  const BroadcastLayout::Offsets stride = e.layout.axes[0].stride;
  // Threads past the end repeat the last run, since all of a block must take part in a report.
  const int64_t run = min(gpu::GlobalThread(), runs - 1);
  const int64_t row = e.layout.rank == 1 ? 0 : run / CeilDiv(width, kRun);
  const int64_t column = (run - row * CeilDiv(width, kRun)) * kRun;
  const int64_t index = row * width + column;
  const int count = static_cast<int>(min(width - column, int64_t{kRun}));
  BroadcastLayout::Offsets at = e.layout.Locate(row, 1);
  at = {at.a + column * stride.a, at.b + column * stride.b, at.c + column * stride.c};
  Values a;
  Values b;
  if (e.function == Function::kWhere) {
    Flags condition;
    condition.Load(first, at.a, stride.a, count);
    a.Load(second, at.b, stride.b, count);
    b.Load(third, at.c, stride.c, count);
    return Values::Store(out, index, count, [&](int i) { return condition[i] != 0 ? a[i] : b[i]; });
  }
  a.Load(first, at.a, stride.a, count);
  if (e.operands > 1) b.Load(second, at.b, stride.b, count);
  if (e.divides()) {
    ErrorWord zero;
#pragma unroll
    for (int i = kRun - 1; i >= 0; --i) {
      if (i < count && b[i] == 0) zero = {1, at.b + i * stride.b, 0};
    }
    gpu::ReportFromBlock(zero, error);
  }
  const auto apply = [&](auto function) {
    using Out = std::conditional_t<std::is_same_v<decltype(function(0, 0)), bool>, Flags, Values>;
    Out::Store(out, index, count, [&](int i) { return function(a[i], b[i]); });
  };
  if constexpr (sizeof(T) < 4) {
    WithComparison(e, apply);
  } else {
    WithExactFunction(e, second, apply);
  }
}

}  // namespace
}  // namespace exact

Plan PlanExactOnGpu(const Problem& problem, const DeviceInfo& device) {
  const Exact e = ExactOf(problem);
  const int size = e.sizes[e.operands - 1];
  auto* kernel = size == 1 ? exact::ExactKernel<uint8_t> : exact::ExactKernel<int16_t>;
  if (size > 2) kernel = size == 4 ? exact::ExactKernel<int32_t> : exact::ExactKernel<int64_t>;
  const int64_t width = std::max<int64_t>(e.layout.axes[0].size, 1);
  const int64_t runs = e.layout.elements / width * CeilDiv(width, exact::RunLength(size));
  const gpu::Grid grid =
      gpu::WithPdl({CeilDiv(runs, exact::kThreads), exact::kThreads}, gpu::SupportsPdl(device));
  // One thread of isin goes through all the candidates, however few threads there are.
  constexpr double kSecondsPerCandidate = 2e-7;
  return {.estimated_seconds = EstimateSeconds(problem.cost, device, 0.001) +
                               static_cast<double>(e.candidates) * kSecondsPerCandidate,
          .launch = [=](const LaunchArgs& args) {
            return gpu::Launch(kernel, grid, args.stream, e, runs, args.inputs[0], args.inputs[1],
                               args.inputs[2], args.outputs[0], args.error);
          }};
}

}  // namespace kernelserve::elementwise
