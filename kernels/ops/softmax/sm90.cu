// softmax on Hopper, for rows that are too long for one block's registers, and for columns. A
// cluster holds them in shared memory, so that x is still read from device memory once.
#include <functional>
#include <numbers>

#include "kernels/lib/reduce/coefficients.h"
#include "kernels/lib/reduce/sm90/cluster_tile.cuh"
#include "kernels/lib/sm90/fast_math.cuh"

namespace kernelserve::reduction::softmax {
namespace {

// Each value takes two of these. At full bandwidth 16-bit values cannot afford expf, and their
// rounding hides the difference.
template <typename T>
__device__ float Exp(float x) {
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  return std::is_same_v<T, float> ? expf(x) : sm90::FastExp2(x * kLog2E);
}

template <typename T, typename Layout>
__global__ void __launch_bounds__(kMaxThreads, 2)
    ClusterSoftmaxKernel(const __grid_constant__ ClusterPlan plan, const T* x, T* out) {
  constexpr int kColumns = Layout::kColumns;
  const Layout layout(plan, TileIndex(plan));
  const TilePipeline<T, Layout> pipeline(plan, layout, x);
  if constexpr (kColumns == 1) layout.PrefetchLaterTile(x);

  // Each thread's online softmax, as the steps arrive.
  OnlineSoftmax states[kColumns];
  pipeline.Forward([&](const auto& fragment) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const auto [old_max, old_sum] = states[j];
      const float row_max = fragment.template Fold<Max>(std::identity(), j, old_max);
      const float shift = ExpShift(row_max);
      const float sum = fragment.template Fold<Sum>([&](float v) { return Exp<T>(v - shift); }, j);
      states[j] = {row_max, old_sum * Exp<T>(old_max - shift) + sum};
    }
  });

  const Coefficients* const shared =
      ClusterReduce(plan, layout.first_column(), states, [](const OnlineSoftmax& total) {
        return Coefficients{ExpShift(total.row_max), 1 / total.row_sum};
      });
  Coefficients of_column[kColumns];
#pragma unroll
  for (int j = 0; j < kColumns; ++j) of_column[j] = shared[j];

  pipeline.Backward([&](auto fragment) {
    fragment.Map([&](float value, int j) {
      return Exp<T>(value - of_column[j].shift) * of_column[j].scale;
    });
    fragment.Store(out + layout.origin());
  });
  sm90::ClusterWait();
}

Result<ReduceShape> ShapeOf(const Problem& problem) {
  if (problem.output(0).dtype == problem.input(0).dtype) return ShapeAlongAxis(problem);
  return Decline("it needs out in the dtype of x");
}

LaunchFn LaunchSoftmax(const Problem& problem, const ClusterPlan& plan) {
  return gpu::DispatchFloat(problem.input(0).dtype, [&]<typename T>() -> LaunchFn {
    const auto kernel = plan.tile.columns == 1 ? ClusterSoftmaxKernel<T, ContiguousLayout<T>>
                                               : ClusterSoftmaxKernel<T, ColumnTileLayout<T>>;
    return [=](const LaunchArgs& args) {
      return gpu::Launch(kernel, ClusterGrid(plan), args.stream, plan,
                         static_cast<const T*>(args.inputs[0]), static_cast<T*>(args.outputs[0]));
    };
  });
}

const bool kRegistered = RegisterClusterKernel(
    {"softmax", ClusterKernel::Tiles::kRowsOrColumns, ShapeOf, LaunchSoftmax});

}  // namespace
}  // namespace kernelserve::reduction::softmax
