#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/shape.h"
#include "kernels/lib/select/row_max.cuh"

namespace kernelserve::argmax {
namespace {

using reduction::ReduceShape;
using selection::kLanes;
using selection::kThreads;
using selection::RowSplits;
using selection::SplitResults;

// One thread for each split, for rows that run down columns or are too short for a warp.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    ColumnMaxKernel(const ReduceShape shape, const RowSplits splits, const T* x,
                    const SplitResults results) {
  gpu::PdlBegin();
  const int64_t split = gpu::GlobalThread() / shape.rows();
  if (split >= splits.count) return;
  const int64_t row = gpu::GlobalThread() - split * shape.rows();
  const int end = static_cast<int>(min((split + 1) * splits.span, splits.length));
  selection::RunningMax running = {static_cast<int>(split * splits.span)};
  const T* column = x + shape.Index(row);
#pragma unroll 8
  for (int at = running.position; at < end; ++at) {
    running.Meet(gpu::ToFloat(column[at * shape.inner]), at);
  }
  results.Store(row * splits.count + split, running.key());
}

// One warp for each row.
__global__ void __launch_bounds__(kThreads)
    MergeKernel(int64_t rows, int splits, const uint64_t* keys, void* out, DType out_dtype) {
  gpu::PdlBegin();
  const int64_t row = gpu::GlobalThread() / kLanes;
  const uint64_t key = selection::MergeSplits(keys + min(row, rows - 1) * splits, splits);
  if (row < rows && threadIdx.x % kLanes == 0) selection::StoreIndex(out, out_dtype, row, key);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  constexpr int64_t kColumnStep = 64;
  constexpr int64_t kThreadsWanted = 1 << 18;
  const ReduceShape shape = reduction::ShapeAlongAxis(problem);
  const int64_t rows = shape.rows();
  const DType dtype = problem.input(0).dtype;
  const DType out_dtype = problem.output(0).dtype;
  const bool by_warps = shape.contiguous() && shape.length > kLanes;
  const RowSplits splits = by_warps
                               ? selection::RowMaxSplits(rows, shape.length)
                               : RowSplits::Of(rows, shape.length, kColumnStep, kThreadsWanted);
  const bool merges = splits.count > 1;
  const bool pdl = gpu::SupportsPdl(device);
  const auto grid = [pdl](int64_t threads) {
    return gpu::WithPdl({CeilDiv(threads, kThreads), kThreads}, pdl);
  };
  const auto launch = [=](const LaunchArgs& args) -> Status {
    const SplitResults results = {merges ? args.workspace_at<uint64_t>(0) : nullptr,
                                  args.outputs[0], out_dtype};
    if (by_warps) {
      KS_RETURN_IF_ERROR(selection::LaunchRowMax({args.inputs[0], dtype, 0, rows, splits, results},
                                                 pdl, args.stream));
    } else {
      KS_RETURN_IF_ERROR(gpu::DispatchFloat(dtype, [&]<typename T>() {
        return gpu::Launch(ColumnMaxKernel<T>, grid(rows * splits.count), args.stream, shape,
                           splits, static_cast<const T*>(args.inputs[0]), results);
      }));
    }
    if (!merges) return {};
    return gpu::Launch(MergeKernel, grid(rows * kLanes), args.stream, rows, splits.count,
                       results.keys, args.outputs[0], out_dtype);
  };
  return Plan{.workspace_bytes = merges ? rows * splits.count * int64_t{sizeof(uint64_t)} : 0,
              .estimated_seconds = EstimateSeconds(problem.cost, device, 0.004),
              .launch = launch};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "argmax", "Splits a few long rows over the device, and merges the splits in a second launch.",
    PlanPortable);

}  // namespace
}  // namespace kernelserve::argmax
