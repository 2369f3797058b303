// Each thread takes runs of four elements, which never cross the end of the innermost axis.
#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/id_check.cuh"
#include "kernels/ops/elementwise/exact.h"

namespace kernelserve::elementwise {
namespace exact {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 4;

using gpu::Vector;

// A run as it lay in memory. Fetching and decoding are apart, so that the loads of all operands are
// in flight together.
struct RunBits {
  Vector<uint32_t> low, high;
  int size;  // Of each element here.
};

// A stride of 0 repeats one element.
__device__ RunBits Fetch(const void* data, int size, int64_t first, int64_t stride, int count) {
  RunBits bits = {{}, {}, size};
  uint32_t (&low)[4] = bits.low.values;
  const char* at = static_cast<const char*>(data) + first * size;
  if (stride == 0 || count < kRun || first % kRun != 0) {
    bits.size = 8;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int64_t value = LoadBits(at, size, i < count ? i * stride : 0);
      uint32_t* pair = (i < 2 ? low : bits.high.values) + i % 2 * 2;
      pair[0] = static_cast<uint32_t>(value);
      pair[1] = static_cast<uint32_t>(value >> 32);
    }
  } else if (size == 1) {
    low[0] = *reinterpret_cast<const uint32_t*>(at);
  } else if (size == 2) {
    const auto pair = *reinterpret_cast<const Vector<uint32_t, 2>*>(at);
    low[0] = pair.values[0];
    low[1] = pair.values[1];
  } else {
    bits.low = *reinterpret_cast<const Vector<uint32_t>*>(at);
    if (size == 8) bits.high = reinterpret_cast<const Vector<uint32_t>*>(at)[1];
  }
  return bits;
}

__device__ void Decode(const RunBits& bits, int64_t (&values)[kRun]) {
  const uint32_t (&low)[4] = bits.low.values;
  const auto each = [&](auto element) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = element(i);
  };
  if (bits.size == 1) return each([&](int i) { return static_cast<uint8_t>(low[0] >> 8 * i); });
  if (bits.size == 2)
    return each([&](int i) { return static_cast<int16_t>(low[i / 2] >> i % 2 * 16); });
  if (bits.size == 4) return each([&](int i) { return static_cast<int32_t>(low[i]); });
  each([&](int i) {
    const uint32_t* pair = (i < 2 ? low : bits.high.values) + i % 2 * 2;
    return static_cast<int64_t>(uint64_t{pair[1]} << 32 | pair[0]);
  });
}

template <typename T, int kWidth = kRun>
__device__ void StoreWhole(void* out, int64_t first, const int64_t (&values)[kRun]) {
#pragma unroll
  for (int i = 0; i < kRun; i += kWidth) {
    Vector<T, kWidth> vector;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) vector.values[j] = static_cast<T>(values[i + j]);
    *reinterpret_cast<Vector<T, kWidth>*>(static_cast<T*>(out) + first + i) = vector;
  }
}

__device__ void Store(void* out, int size, int64_t first, int count,
                      const int64_t (&values)[kRun]) {
  if (count == kRun && first % kRun == 0) {
    if (size == 1) return StoreWhole<uint8_t>(out, first, values);
    if (size == 2) return StoreWhole<int16_t>(out, first, values);
    if (size == 4) return StoreWhole<int32_t>(out, first, values);
    return StoreWhole<int64_t, 2>(out, first, values);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < count) StoreBits(out, size, first + i, values[i]);
  }
}

__global__ void __launch_bounds__(kThreads)
    ExactKernel(const Exact e, int64_t runs, const void* first, const void* second,
                const void* third, void* out, ErrorWord* error) {
  gpu::PdlBegin();
  const BroadcastLayout::Axis inner = e.layout.axes[0];
  const int64_t runs_per_row = CeilDiv(inner.size, kRun);
  int64_t zero_at = -1;
#pragma unroll 1
  for (int64_t run = gpu::GlobalThread(); run < runs; run += gpu::GridThreads()) {
    const int64_t row = e.layout.rank == 1 ? 0 : run / runs_per_row;
    const int64_t column = (run - row * runs_per_row) * kRun;
    const int count = static_cast<int>(min(inner.size - column, int64_t{kRun}));
    BroadcastLayout::Offsets at = {column * inner.stride.a, column * inner.stride.b,
                                   column * inner.stride.c};
    if (e.layout.rank > 1) at = e.layout.Locate(row * inner.size + column);
    RunBits bits[Exact::kMaxOperands] = {Fetch(first, e.sizes[0], at.a, inner.stride.a, count)};
    if (e.operands > 1) bits[1] = Fetch(second, e.sizes[1], at.b, inner.stride.b, count);
    if (e.operands > 2) bits[2] = Fetch(third, e.sizes[2], at.c, inner.stride.c, count);
    int64_t a[kRun];
    int64_t b[kRun] = {};
    int64_t c[kRun] = {};
    Decode(bits[0], a);
    if (e.operands > 1) Decode(bits[1], b);
    if (e.operands > 2) Decode(bits[2], c);
    if (e.divides() && zero_at < 0) {
#pragma unroll
      for (int i = kRun - 1; i >= 0; --i) {
        if (i < count && b[i] == 0) zero_at = at.b + i * inner.stride.b;
      }
    }
    WithExactFunction(e, second, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) a[i] = function(a[i], b[i], c[i]);
    });
    Store(out, e.out_size, row * inner.size + column, count, a);
  }
  if (e.divides()) gpu::ReportFromBlock({zero_at >= 0 ? 1U : 0U, zero_at, 0}, error);
}

}  // namespace
}  // namespace exact

Plan PlanExactOnGpu(const Problem& problem, const DeviceInfo& device) {
  const Exact e = ExactOf(problem);
  const int64_t width = std::max<int64_t>(e.layout.axes[0].size, 1);
  const int64_t runs = e.layout.elements / width * CeilDiv(width, exact::kRun);
  const gpu::Grid grid =
      gpu::WithPdl(gpu::ReportingGrid(runs, exact::kThreads), gpu::SupportsPdl(device));
  // One thread of isin goes through all the candidates, however few threads there are.
  constexpr double kSecondsPerCandidate = 2e-7;
  return {.estimated_seconds = EstimateSeconds(problem.cost, device, 0.001) +
                               static_cast<double>(e.candidates) * kSecondsPerCandidate,
          .launch = [=](const LaunchArgs& args) {
            return gpu::Launch(exact::ExactKernel, grid, args.stream, e, runs, args.inputs[0],
                               args.inputs[1], args.inputs[2], args.outputs[0], args.error);
          }};
}

}  // namespace kernelserve::elementwise
