// Selection on the CPU.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/select/rank_key.h"
#include "kernelserve/convert.h"

namespace kernelserve::selection {

// Calls visit(key) for each of `length` neighbouring elements, from element `first` on.
template <typename Visit>
void ForEachKey(const void* x, DType dtype, int64_t first, int64_t length, const Visit& visit) {
  std::array<float, 1024> run;
  for (int64_t begin = 0; begin < length; begin += std::ssize(run)) {
    const int64_t count = std::min(std::ssize(run), length - begin);
    ToFloats(x, dtype, first + begin, count, run.data());
    for (int64_t i = 0; i < count; ++i) visit(RankKey(run[i], begin + i));
  }
}

// Moves the `count` greatest keys to the front, with the least of them last, and returns that one.
inline uint64_t MoveGreatestToFront(std::span<uint64_t> keys, int64_t count) {
  std::ranges::nth_element(keys, keys.begin() + (count - 1), std::greater());
  return keys[count - 1];
}

using RowFn = std::function<void(const LaunchArgs& args, int64_t row, std::span<uint64_t> keys)>;

// Gives each row's keys to `run`, which may reorder them. The rows are those of input 0.
inline Plan PlanOverRows(int64_t rows, int64_t length, DType dtype, const RowFn& run) {
  constexpr double kSecondsPerKey = 5e-8;
  const int64_t rows_per_task = std::max<int64_t>(CeilDiv(rows, ThreadCount()), 1);
  return {.workspace_bytes = CeilDiv(rows, rows_per_task) * length * int64_t{sizeof(uint64_t)},
          .estimated_seconds = static_cast<double>(rows_per_task * length) * kSecondsPerKey,
          .launch = OnCpuStream([=](const LaunchArgs& args) {
            ParallelRanges(rows, rows_per_task, [&](int64_t begin, int64_t end) {
              uint64_t* keys = args.workspace_at<uint64_t>(0) + begin / rows_per_task * length;
              for (int64_t row = begin; row < end; ++row) {
                ForEachKey(args.inputs[0], dtype, row * length, length,
                           [&](uint64_t key) { keys[IndexOf(key)] = key; });
                run(args, row, {keys, keys + length});
              }
            });
          })};
}

}  // namespace kernelserve::selection
