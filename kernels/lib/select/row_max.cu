#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/select/row_max.cuh"

namespace kernelserve::selection {
namespace {

constexpr int kElementsInFlight = 32;  // For each lane.

// Without the second bound, the compiler saves registers by keeping fewer loads in flight.
template <typename T>
__global__ void __launch_bounds__(kThreads, 4) RowMaxKernel(const RowMax work) {
  using Vector = gpu::Vector<T>;
  constexpr int kInFlight = kElementsInFlight / Vector::kSize;
  const RowSplits& splits = work.splits;
  const int lane = Thread() % kLanes;
  // Warps past the end repeat the last split without storing, since a whole wave must shuffle.
  const int64_t warp = gpu::GlobalThread() / kLanes;
  const int64_t task = min(warp, work.rows * splits.count - 1);
  const int64_t row = task / splits.count;
  const int begin = static_cast<int>((task - row * splits.count) * splits.span);
  const int count = static_cast<int>(min(splits.span, splits.length - begin));
  const int64_t first = (work.first_row + row) * splits.length + begin;
  const T* const x = static_cast<const T*>(work.x) + first;
  // Single elements come before and after the aligned vectors.
  const int head = min(static_cast<int>(-first & (Vector::kSize - 1)), count);
  const int vectors = (count - head) / Vector::kSize;
  const int tail = head + vectors * Vector::kSize;
  gpu::PdlBegin();

  RunningMax running = {0};
  if (lane < head) running.Meet(gpu::ToFloat(x[lane]), lane);
#pragma unroll 1
  for (int next = lane; next < vectors; next += kInFlight * kLanes) {
    const auto which = [&](int j) { return min(next + j * kLanes, vectors - 1); };
    Vector loaded[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      loaded[j] = reinterpret_cast<const Vector*>(x + head)[which(j)];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
#pragma unroll
      for (int i = 0; i < Vector::kSize; ++i) {
        running.Meet(gpu::ToFloat(loaded[j].values[i]), head + which(j) * Vector::kSize + i);
      }
    }
  }
  if (lane < count - tail) running.Meet(gpu::ToFloat(x[tail + lane]), tail + lane);
  running.position += begin;
  const uint64_t key = gpu::LaneReduce<kLanes>(running.key(), Greater());
  if (warp == task && lane == 0) work.results.Store(task, key);
#pragma unroll 1
  for (int64_t i = gpu::GlobalThread(); i < work.zero_count; i += gpu::GridThreads()) {
    work.zeros[i] = 0;
  }
}

}  // namespace

RowSplits RowMaxSplits(int64_t rows, int64_t length) {
  constexpr int64_t kWarpsWanted = 4096;  // About what a large card runs at once.
  return RowSplits::Of(rows, length, kElementsInFlight * kLanes, kWarpsWanted);
}

Status LaunchRowMax(const RowMax& work, bool pdl, Stream* stream) {
  const int64_t blocks = CeilDiv(work.rows * work.splits.count, kWarps);
  return gpu::DispatchFloat(work.dtype, [&]<typename T>() {
    return gpu::Launch(RowMaxKernel<T>, gpu::WithPdl({blocks, kThreads}, pdl), stream, work);
  });
}

}  // namespace kernelserve::selection
