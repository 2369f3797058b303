// sum, mean and max on any GPU. Columns that make whole packs take ColumnTileKernel, and all else
// the Reducer's own kernels.
#include "kernels/lib/reduce/reducer.cuh"
#include "kernels/ops/reduce/op.h"

namespace kernelserve::reduction::reduce {
namespace {

// A block takes one split of a tile of neighbouring columns. Split::threads threads share each pack
// of columns, and combine their results in shared memory, so that a full device leaves few
// partials.
// Without the 1 in its bounds, ptxas would save registers by adding before all loads have started.
template <typename T, typename Op>
__global__ void __launch_bounds__(2 * kMaxThreads, 1)
    ColumnTileKernel(const ReduceParams<Scalar<Op>, StoreQuotient> p) {
  __shared__ Pack totals[kMaxThreads];
  gpu::PdlLaunchDependents();
  const Split& split = p.split;
  const ReduceShape& shape = split.shape;
  const int thread = static_cast<int>(threadIdx.x);
  const int tile_packs = kMaxThreads / split.threads;
  const unsigned tiles = gridDim.x / static_cast<unsigned>(split.splits);
  const int64_t index = blockIdx.x / tiles;
  const int64_t first_row = int64_t{blockIdx.x % tiles} * tile_packs * kPack;

  // Each thread walks down its pack of columns.
  const int64_t row = first_row + thread % tile_packs * kPack;
  const int64_t position = index * split.threads + thread / tile_packs;
  const int64_t step = split.splits * split.threads;
  int64_t at = shape.Index(row, position);
  int64_t left = row < shape.rows() ? CeilDiv(shape.length - position, step) : 0;
  Pack total;
#pragma unroll
  for (float& value : total.values) value = Op::kIdentity;
#pragma unroll 1
  for (; left > 0; left -= kPacks, at += kPacks * step * shape.inner) {
    const int count = (left < kPacks ? static_cast<int>(left) : kPacks) * kPack;
    Pack packs[kPacks];
    LoadVectors<Cache::kEvictFirst>(static_cast<const T*>(p.x.data) + at, step * shape.inner, count,
                                    packs);
    if constexpr (std::is_same_v<Op, Max>) PadPacks(packs, count, Max::kIdentity);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      float part = packs[0].values[j];
#pragma unroll
      for (int i = 1; i < kPacks; ++i) part = Op::Combine(part, packs[i].values[j]);
      total.values[j] = Op::Combine(total.values[j], part);
    }
  }
  totals[thread] = total;
  __syncthreads();

  // Then a thread for each column combines its totals.
  for (int i = thread; i < tile_packs * kPack && first_row + i < shape.rows(); i += kMaxThreads) {
    Scalar<Op> state;
#pragma unroll 8
    for (int member = 0; member < split.threads; ++member) {
      state.Merge({totals[member * tile_packs + i / kPack].values[i % kPack]});
    }
    p.Put(first_row + i, index, state);
  }
}

// As many threads as the device runs at once, as long as each has kPacks loads to make.
Split SplitColumnTiles(const ReduceShape& shape, const DeviceInfo& device) {
  // This leaves a tile at least eight packs wide, which is a cache line of 16-bit values.
  constexpr int64_t kMaxSharing = kMaxThreads / 8;
  const int64_t resident = int64_t{2} * kMaxThreads * device.processors;
  const int64_t sharing = std::clamp<int64_t>(resident / ColumnPacks(shape), 1,
                                              std::max<int64_t>(shape.length / kPacks, 1));
  const auto threads = static_cast<int>(std::bit_floor<uint64_t>(std::min(sharing, kMaxSharing)));
  return {shape, threads, sharing / threads};
}

template <typename Op>
Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const ReduceShape shape = ShapeAlongAxis(problem);
  const Operands operands(problem);
  const DType dtype = problem.input(0).dtype;
  const Access access = ChooseAccess(shape, dtype);
  const bool tiled = !shape.contiguous() && access == Access::kVector;
  const Split split =
      tiled ? SplitColumnTiles(shape, device) : Reducer<Scalar<Op>>::SplitOf(shape, device);
  BufferLayout workspace;
  const Reducer<Scalar<Op>> reducer(split, device, workspace);
  const auto launch = [=, divisor = DivisorOf(problem)](const LaunchArgs& args) {
    const TensorRef x = operands.input(args, 0);
    const StoreQuotient store = {operands.output(args, 0), divisor};
    if (!tiled) return reducer.Run(args, x, access, store);
    const auto kernel =
        gpu::DispatchFloat(dtype, [&]<typename T>() { return &ColumnTileKernel<T, Op>; });
    const int64_t tiles = CeilDiv(ColumnPacks(shape), kMaxThreads / split.threads);
    return reducer.RunWith(kernel, {tiles * split.splits, kMaxThreads}, args, x, store);
  };
  return Plan{.workspace_bytes = workspace.bytes(),
              .estimated_seconds = SecondsOfPasses(1, split, dtype, device),
              .launch = launch};
}

const bool kRegistered = RegisterPortable("sum", PlanPortable<Sum>) &&
                         RegisterPortable("mean", PlanPortable<Sum>) &&
                         RegisterPortable("max", PlanPortable<Max>);

}  // namespace
}  // namespace kernelserve::reduction::reduce
