#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/select/row_max.cuh"

namespace kernelserve::selection {
namespace {

constexpr int kPacksInFlight = 4;
constexpr int kWarpPack = kLanes * gpu::kPack;

__global__ void __launch_bounds__(kThreads) RowMaxKernel(const RowMax work) {
  gpu::PdlBegin();
  const RowSplits& splits = work.splits;
  // Warps past the end repeat the last split without storing, since a whole wave must shuffle.
  const int64_t warp = gpu::GlobalThread() / kLanes;
  const int64_t task = min(warp, work.rows * splits.count - 1);
  const int64_t row = task / splits.count;
  const int64_t begin = (task - row * splits.count) * splits.span;
  const int64_t end = min(begin + splits.span, splits.length);
  const int64_t first = (work.first_row + row) * splits.length;
  const int64_t start = begin + Thread() % kLanes * gpu::kPack;
  RunningMax running = {static_cast<int>(start)};
#pragma unroll 1
  for (int64_t at = start; at < end; at += kPacksInFlight * kWarpPack) {
    const int left = static_cast<int>(end - at);
    gpu::PackBits bits[kPacksInFlight];
#pragma unroll
    for (int j = 0; j < kPacksInFlight; ++j) {
      bits[j] = gpu::FetchPack(work.x, work.dtype, first + at + j * kWarpPack,
                               gpu::PackCount(left - j * kWarpPack));
    }
#pragma unroll
    for (int j = 0; j < kPacksInFlight; ++j) {
      const gpu::Pack pack = gpu::DecodePack(bits[j], work.dtype);
#pragma unroll
      for (int i = 0; i < gpu::kPack; ++i) {
        const int step = j * kWarpPack + i;
        if (step < left) running.Meet(pack.values[i], static_cast<int>(at) + step);
      }
    }
  }
  const uint64_t key = gpu::LaneReduce<kLanes>(start < end ? running.key() : 0, Greater());
  if (warp == task && Thread() % kLanes == 0) work.results.Store(task, key);
#pragma unroll 1
  for (int64_t i = gpu::GlobalThread(); i < work.zero_count; i += gpu::GridThreads()) {
    work.zeros[i] = 0;
  }
}

}  // namespace

RowSplits RowMaxSplits(int64_t rows, int64_t length) {
  constexpr int64_t kWarpsWanted = 4096;  // About what a large card runs at once.
  return RowSplits::Of(rows, length, kPacksInFlight * kWarpPack, kWarpsWanted);
}

Status LaunchRowMax(const RowMax& work, bool pdl, Stream* stream) {
  const int64_t blocks = CeilDiv(work.rows * work.splits.count, kWarps);
  return gpu::Launch(RowMaxKernel, gpu::WithPdl({blocks, kThreads}, pdl), stream, work);
}

}  // namespace kernelserve::selection
