// How the portable kernels divide rows among threads. As in a split-K GEMM, a row that is too long
// for one group of threads is cut into splits, whose partial states are merged afterwards.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/core/registry.h"
#include "kernels/lib/reduce/all_reduce.cuh"

namespace kernelserve::reduction {

inline constexpr int kThreads = 128;  // In a block, unless one group has more.
inline constexpr int kPacks = 4;      // A thread loads this many before it waits for any.
inline constexpr int kValuesPerThread = kPacks * kPack;
static_assert(kMaxRowInRegisters == kMaxThreads * kValuesPerThread);

struct Split {
  ReduceShape shape;
  int threads = 1;           // In the group that reduces one split: a power of two.
  int64_t splits = 1;        // Of each row.
  int64_t split_length = 0;  // For contiguous rows. The splits of a column interleave.
};

// The smallest group with a thread for each item, or else the largest.
inline int GroupSizeFor(int64_t items) {
  return static_cast<int>(std::bit_ceil<uint32_t>(std::clamp<int64_t>(items, 1, kMaxThreads)));
}

inline gpu::Grid GroupGrid(int64_t groups, int group_size = 1) {
  const int threads = std::max(group_size, kThreads);
  return {CeilDiv(groups, threads / group_size), threads};
}

inline gpu::Grid RowGrid(const Split& split) {
  return GroupGrid(split.shape.outer * split.splits, split.threads);
}

// Each split fits in its group's registers. So does a whole row, if `max_threads` can hold it.
inline Split SplitRows(const ReduceShape& shape, int max_threads = kMaxThreads) {
  const int64_t wanted = CeilDiv(shape.length, kValuesPerThread);
  const int threads = wanted <= max_threads ? GroupSizeFor(wanted) : kThreads;
  const int64_t length = int64_t{threads} * kValuesPerThread;
  return {shape, threads, std::max<int64_t>(CeilDiv(shape.length, length), 1), length};
}

// For Plan::estimated_seconds. `passes` counts the reads and the writes of the whole tensor.
inline double SecondsOfPasses(int passes, const Split& split, DType dtype,
                              const DeviceInfo& device) {
  constexpr double kRowBytes = 64;       // A short row wastes most of each access.
  constexpr double kLoadSeconds = 1e-6;  // For a thread that waits on one load after another.
  const ReduceShape& shape = split.shape;
  const double bytes = static_cast<double>(shape.elements()) * SizeOf(dtype) +
                       kRowBytes * static_cast<double>(shape.rows() + shape.results);
  int64_t loads = shape.rows_per_result() * split.splits / kMaxThreads;
  if (!shape.contiguous()) loads += shape.length / (split.splits * split.threads * kPacks);
  return EstimateSeconds({0, passes * bytes}, device, 1) +
         kLoadSeconds * static_cast<double>(loads);
}

inline bool RegisterPortable(const std::string& op, decltype(Kernel::plan) plan) {
  return RegisterKernel({.op = op,
                         .name = op + ".portable",
                         .doc = "Holds short rows in registers, and splits long ones among blocks.",
                         .backend = gpu::kBackend,
                         .plan = std::move(plan)});
}

}  // namespace kernelserve::reduction
