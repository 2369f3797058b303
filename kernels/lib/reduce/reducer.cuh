// Reduces each row of a tensor to a state, on any GPU, and calls epilogue(result, state) on the
// device. One kernel reduces the splits. Unless a result has just one, MergeKernel follows.
#pragma once

#include "kernels/lib/reduce/row_tile.cuh"

namespace kernelserve::reduction {

// The parameters of these kernels. A Welford state is that of x minus a pivot, the result's first
// value, until Finish. The splits' means are then small, so that their differences keep all their
// digits.
template <typename State, typename Epilogue>
struct ReduceParams {
  Split split;
  TensorRef x;
  int64_t partials_per_result;
  State* partials;
  Epilogue epilogue;

  __device__ void Put(int64_t row, int64_t index, const State& state) const {
    if (partials_per_result == 1) return Finish(row, state);
    partials[split.shape.PartialIndex(row, split.splits, index)] = state;
  }

  __device__ void Finish(int64_t result, State state) const {
    if constexpr (std::is_same_v<State, Welford>) {
      if (state.count > 0) state.mean += gpu::LoadFloat(x.data, x.dtype, split.shape.Index(result));
    }
    epilogue(result, state);
  }
};

// A sum or a maximum of contiguous rows, whose splits stream through the registers. The order of
// the values does not matter, so even an unaligned row is read in vectors. The few elements before
// and after those take a thread each, and such a row has at least kStride threads.
template <typename T, typename Op, typename Epilogue>
__global__ void __launch_bounds__(2 * kMaxThreads, 1)
    StreamRowsKernel(const ReduceParams<Scalar<Op>, Epilogue> p) {
  // Only rms_norm, after its sum of squares, reads x again.
  constexpr Cache kCache = std::is_same_v<Op, SumOfSquares> ? Cache::kKeep : Cache::kEvictFirst;
  gpu::PdlLaunchDependents();
  const auto slice = RowSlice::Of<uint32_t>(p.split);
  const T* const x = static_cast<const T*>(p.x.data) + slice.first;
  const int lane = GroupLane(p.split.threads);
  const int head = min(static_cast<int>(-slice.first & (kPack - 1)), slice.size);
  const int body = (slice.size - head) & -kPack;
  const int edge_at = lane < head ? lane : lane + body;
  const T edge = edge_at < slice.size ? x[edge_at] : T();

  const int step = p.split.threads * kPack;
  float total = Op::kIdentity;
#pragma unroll 1
  for (int at = lane * kPack; at < body; at += kPacks * step) {
    const int count = CountValues(body - at, step);
    Pack packs[kPacks];
    LoadVectors<kCache>(x + head + at, step, count, packs);
    // Also for a sum, whose missing values are 0 already: it keeps the loads ahead of the adds.
    PadPacks(packs, count, Op::kIdentity);
    total = Op::Combine(total, FoldPacks<Op>(packs));
  }
  if (edge_at < slice.size) total = Op::Combine(total, Op::Term(gpu::ToFloat(edge)));
  total = GroupAllReduce<Op>(total, p.split.threads);
  if (slice.leader) p.Put(slice.row, slice.index, {total});
}

// The same with generic access, and of x - `subtrahend` if that is present.
template <typename Op, typename Epilogue>
__global__ void __launch_bounds__(kMaxThreads)
    StreamGenericRowsKernel(const ReduceParams<Scalar<Op>, Epilogue> p, TensorRef subtrahend) {
  const auto slice = RowSlice::Of<int64_t>(p.split);
  float total = Op::kIdentity;
#pragma unroll 1
  for (int skip = 0; skip < slice.size; skip += p.split.threads * kValuesPerThread) {
    GenericTile tile(p.split, p.x, skip);
    tile.Zip(subtrahend, slice.first, std::minus<>());
    total = Op::Combine(total, tile.Fold<Op>());
  }
  total = GroupAllReduce<Op>(total, p.split.threads);
  if (slice.leader) p.Put(slice.row, slice.index, {total});
}

// The Welford or online-softmax state of contiguous rows, in two passes over the registers.
template <typename Tile, typename State, typename Epilogue>
__global__ void __launch_bounds__(Tile::kLaunchBound)
    RowTilesKernel(const ReduceParams<State, Epilogue> p) {
  Tile tile(p.split, p.x);
  State state;
  if constexpr (std::is_same_v<State, Welford>) {
    const int64_t pivot_at = tile.result * p.split.shape.length;
    if (tile.size > 0) tile.Subtract(gpu::LoadFloat(p.x.data, Tile::DTypeOf(p.x), pivot_at));
    state = tile.Center();
  } else {
    state = tile.Exponentiate();
  }
  if (tile.leader) p.Put(tile.row, tile.index, state);
}

// Any state of rows that run down columns. A thread takes eight neighbouring columns, so that it
// still loads packs. The splits interleave, which keeps neighbouring threads on neighbouring memory
// however few the columns are.
template <typename State, typename Epilogue>
__global__ void __launch_bounds__(kThreads) ColumnsKernel(const ReduceParams<State, Epilogue> p) {
  constexpr bool kWelford = std::is_same_v<State, Welford>;
  const int64_t length = p.split.shape.length;
  const int64_t inner = p.split.shape.inner;
  const int64_t splits = p.split.splits;
  const int64_t packs_across = CeilDiv(inner, kPack);
  const int64_t column = gpu::GlobalThread() % packs_across * kPack;
  const int64_t index = gpu::GlobalThread() / packs_across % splits;
  const int64_t outer = gpu::GlobalThread() / packs_across / splits;
  if (outer >= p.split.shape.outer) return;
  const int columns = gpu::PackCount(inner - column);
  const int64_t first = outer * length * inner + column;

  Pack pivots = {};
  if (kWelford && length > 0) pivots = gpu::LoadPack(p.x.data, p.x.dtype, first, columns);
  State states[kPack];
#pragma unroll 1
  for (int64_t start = index; start < length; start += kPacks * splits) {
    gpu::PackBits bits[kPacks];
    int loaded = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int64_t at = start + i * splits;
      loaded += at < length ? 1 : 0;
      bits[i] = gpu::FetchPack(p.x.data, p.x.dtype, first + at * inner, at < length ? columns : 0);
    }
    Pack packs[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[i] = gpu::DecodePack(bits[i], p.x.dtype);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      // The counts are all equal. Saying so lets the columns share one division.
      if constexpr (kWelford) states[j].count = states[kPack - 1].count;
      states[j].Merge(State::Of([&](const auto& visit) {
#pragma unroll
        for (int i = 0; i < kPacks; ++i) {
          if (i < loaded) visit(packs[i].values[j] - pivots.values[j]);
        }
      }));
    }
  }

  // Shifting the states down gives one copy of the epilogue, and keeps them in registers.
#pragma unroll 1
  for (int j = 0; j < columns; ++j) {
    p.Put(outer * inner + column + j, index, states[0]);
#pragma unroll
    for (int i = 1; i < kPack; ++i) states[i - 1] = states[i];
  }
}

// A group of `threads` merges the partials of each result.
template <typename State, typename Epilogue>
__global__ void __launch_bounds__(kMaxThreads)
    MergeKernel(const ReduceParams<State, Epilogue> p, int threads) {
  const int64_t result = gpu::GlobalThread() >> Log2(threads);
  const bool exists = result < p.split.shape.results;
  const int64_t count = exists ? p.partials_per_result : 0;
  const State* const partials = p.partials + result * count;
  State state[1];
  gpu::PdlWait();
#pragma unroll 1
  for (int64_t i = GroupLane(threads); i < count; i += 2 * threads) {
    State pair = partials[i];
    pair.Merge(i + threads < count ? partials[i + threads] : State());
    state[0].Merge(pair);
  }
  MergeThreads(state, [&](auto op, auto& values) {
#pragma unroll
    for (float& value : values) value = GroupAllReduce<decltype(op)>(value, threads);
  });
  if (exists && GroupLane(threads) == 0) p.Finish(result, state[0]);
}

inline int64_t ColumnPacks(const ReduceShape& shape) {
  return shape.outer * CeilDiv(shape.inner, kPack);
}

template <typename State>
class Reducer {
 public:
  // Adds the partials to `workspace`.
  Reducer(const Split& split, const DeviceInfo& device, BufferLayout& workspace)
      : split_(split),
        count_(split.shape.rows_per_result() * split.splits),
        partials_at_(workspace.Add(count_ == 1 ? 0 : split.shape.results * count_ * sizeof(State))),
        pdl_(kIsScalar<State> && gpu::SupportsPdl(device)) {}

  // The Split for Run.
  static Split SplitOf(const ReduceShape& shape, const DeviceInfo& device) {
    constexpr int64_t kMinColumn = 32;    // Enough values for a thread to repay its partials.
    constexpr int64_t kMaxSplits = 2048;  // Few enough for one group to merge quickly.
    if (!shape.contiguous()) {
      const int64_t to_fill =
          int64_t{kMaxThreads} * device.processors / std::max<int64_t>(ColumnPacks(shape), 1);
      return {shape, 1, std::max<int64_t>(std::min(to_fill, shape.length / kMinColumn), 1)};
    }
    Split split = SplitRows(shape);
    if (kIsScalar<State> && split.splits > kMaxSplits) {
      split.split_length = RoundUp(CeilDiv(shape.length, kMaxSplits), split.split_length);
      split.splits = CeilDiv(shape.length, split.split_length);
    }
    return split;
  }

  template <typename Epilogue>
  Status Run(const LaunchArgs& args, TensorRef x, Access access, const Epilogue& epilogue) const {
    if (!split_.shape.contiguous()) {
      const gpu::Grid grid = GroupGrid(ColumnPacks(split_.shape) * split_.splits);
      return RunWith(ColumnsKernel<State, Epilogue>, grid, args, x, epilogue);
    }
    if constexpr (kIsScalar<State>) {
      using Op = typename State::Operation;
      if (access == Access::kGeneric) {
        return RunWith(StreamGenericRowsKernel<Op, Epilogue>, RowGrid(split_), args, x, epilogue,
                       TensorRef());
      }
      const auto kernel = gpu::DispatchFloat(
          x.dtype, [&]<typename T>() { return &StreamRowsKernel<T, Op, Epilogue>; });
      return RunWith(kernel, RowGrid(split_), args, x, epilogue);
    } else {
      const auto kernel = DispatchTile(
          access, x.dtype, [&]<typename Tile>() { return &RowTilesKernel<Tile, State, Epilogue>; });
      return RunWith(kernel, RowGrid(split_), args, x, epilogue);
    }
  }

  // With the caller's choice of kernel for the splits. It takes ReduceParams, and then `more`.
  template <typename SplitKernel, typename Epilogue, typename... More>
  Status RunWith(SplitKernel kernel, const gpu::Grid& grid, const LaunchArgs& args, TensorRef x,
                 const Epilogue& epilogue, const More&... more) const {
    const ReduceParams<State, Epilogue> p = {split_, x, count_,
                                             args.workspace_at<State>(partials_at_), epilogue};
    KS_RETURN_IF_ERROR(gpu::Launch(kernel, grid, args.stream, p, more...));
    if (count_ == 1) return {};
    const int threads = GroupSizeFor(count_ / 2);
    gpu::Grid merge_grid = GroupGrid(split_.shape.results, threads);
    merge_grid.pdl = pdl_;
    return gpu::Launch(MergeKernel<State, Epilogue>, merge_grid, args.stream, p, threads);
  }

 private:
  Split split_;
  int64_t count_;  // Of the partials of each result.
  int64_t partials_at_;
  bool pdl_;
};

// The epilogue of a sum, a mean or a maximum. A divisor in device memory replaces the constant one.
struct StoreQuotient {
  TensorRef out;
  float divisor = 1;
  const float* device_divisor = nullptr;

  template <typename Op>
  __device__ void operator()(int64_t row, const Scalar<Op>& state) const {
    const float by = device_divisor == nullptr ? divisor : *device_divisor;
    gpu::StoreFloat(out.data, out.dtype, row, state.value / by);
  }
};

}  // namespace kernelserve::reduction
