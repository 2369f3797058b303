// Reductions on the CPU. States are float64, and rows are split in a way that does not depend on
// the number of threads, so results repeat.
#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/registry.h"
#include "kernels/lib/reduce/coefficients.h"
#include "kernelserve/convert.h"

namespace kernelserve::reduction {

inline constexpr int64_t kTaskElements = 1 << 16;
inline constexpr int64_t kRun = 2048;
using Floats = std::array<float, kRun>;

// Gives up to kRun neighbouring values of the input.
using LoadRun = std::function<void(int64_t first, int64_t count, float* values)>;

inline LoadRun RunsOf(TensorRef x) {
  return [x](int64_t first, int64_t count, float* values) {
    ToFloats(x.data, x.dtype, first, count, values);
  };
}

template <typename State>
class CpuReducer {
 public:
  using Epilogue = std::function<void(int64_t result, const State&)>;

  CpuReducer(const ReduceShape& shape, BufferLayout& workspace)
      : shape_(shape),
        split_length_(kTaskElements / columns()),
        splits_(std::max<int64_t>(CeilDiv(shape.length, split_length_), 1)),
        partials_at_(workspace.Add(
            partials_per_result() > 1 ? shape.rows() * splits_ * int64_t{sizeof(State)} : 0)) {}

  void Run(const LaunchArgs& args, const LoadRun& load, const Epilogue& epilogue) const {
    auto* const partials = args.workspace_at<State>(partials_at_);
    const int64_t tasks = shape_.outer * splits_ * CeilDiv(shape_.inner, kColumns);
    const int64_t elements = std::clamp<int64_t>(shape_.length * columns(), 16, kTaskElements);
    ParallelRanges(tasks, kTaskElements / elements, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) ReduceSplit(task, load, partials, epilogue);
    });
    const int64_t count = partials_per_result();
    if (count == 1) return;
    ParallelRanges(shape_.results, kRun / (count + 1) + 1, [&](int64_t begin, int64_t end) {
      for (int64_t result = begin; result < end; ++result) {
        State state;
        for (int64_t i = 0; i < count; ++i) state.Merge(partials[result * count + i]);
        epilogue(result, state);
      }
    });
  }

 private:
  static constexpr int64_t kColumns = 64;  // Rows that run down columns go this many at a time.

  int64_t columns() const { return std::clamp<int64_t>(shape_.inner, 1, kColumns); }
  int64_t partials_per_result() const { return shape_.rows_per_result() * splits_; }

  void ReduceSplit(int64_t task, const LoadRun& load, State* partials,
                   const Epilogue& epilogue) const {
    const int64_t inner = shape_.inner;
    const int64_t tiles = CeilDiv(inner, kColumns);
    const int64_t column = task % tiles * kColumns;
    const int64_t split = task / tiles % splits_;
    const int64_t first_row = task / tiles / splits_ * inner + column;
    const int64_t width = std::min(kColumns, inner - column);
    const int64_t end = std::min(shape_.length, (split + 1) * split_length_);
    std::array<State, kColumns> states;
    Floats values;
    for (int64_t position = split * split_length_; position < end; position += kRun / width) {
      const int64_t height = std::min(kRun / width, end - position);
      const int64_t first = shape_.Index(first_row, position);
      if (width == inner) load(first, height * width, values.data());
      for (int64_t i = 0; width < inner && i < height; ++i)
        load(first + i * inner, width, &values[i * width]);
      for (int64_t j = 0; j < width; ++j) {
        states[j].Merge(State::Of([&](const auto& visit) {
          for (int64_t i = 0; i < height; ++i) visit(values[i * width + j]);
        }));
      }
    }
    for (int64_t j = 0; j < width; ++j) {
      if (partials_per_result() == 1) {
        epilogue(first_row + j, states[j]);
      } else {
        partials[shape_.PartialIndex(first_row + j, splits_, split)] = states[j];
      }
    }
  }

  ReduceShape shape_;
  int64_t split_length_;
  int64_t splits_;
  int64_t partials_at_;
};

// Neighbouring elements: positions of one contiguous row, or one position of several columns.
struct RowRun {
  int64_t count;
  int64_t first_result;
  int64_t first_position;
  bool contiguous;

  int64_t result(int64_t i) const { return contiguous ? first_result : first_result + i; }
  int64_t position(int64_t i) const { return contiguous ? first_position + i : first_position; }
};

// Writes the input to `out`, after `change` has changed each run of it in place.
inline void MapRuns(const ReduceShape& shape, const LoadRun& load, TensorRef out,
                    const std::function<void(const RowRun&, Floats& values)>& change) {
  ParallelRanges(shape.elements(), kTaskElements, [&](int64_t begin, int64_t end) {
    Floats values;
    for (int64_t count = 0; begin < end; begin += count) {
      count = std::min({kRun, end - begin, shape.width() - begin % shape.width()});
      const int64_t row = begin / shape.inner / shape.length * shape.inner + begin % shape.inner;
      load(begin, count, values.data());
      change({count, row % shape.results, begin / shape.inner % shape.length, shape.contiguous()},
             values);
      FromFloats(values.data(), count, out.data, out.dtype, begin);
    }
  });
}

template <typename Formula>
void ApplyOnCpu(const ApplyParams& p, const CoefficientArrays& arrays) {
  MapRuns(p.shape, RunsOf(p.x), p.out, [&](const RowRun& run, Floats& values) {
    for (int64_t i = 0; i < run.count; ++i)
      values[i] = Formula::Of(values[i], arrays[run.result(i)]);
    const auto zip = [&](TensorRef tensor, const auto& function) {
      if (tensor.data == nullptr) return;
      Floats others;
      ToFloats(tensor.data, tensor.dtype, run.first_position, run.count, others.data());
      for (int64_t i = 0; i < run.count; ++i) values[i] = function(values[i], others[i]);
    };
    zip(p.weight, std::multiplies<>());
    zip(p.bias, std::plus<>());
  });
}

// The plan of a kernel that reduces `shape`, and maps it at most once.
inline Plan CpuPlan(const Problem& problem, const ReduceShape& shape, const DeviceInfo& device,
                    const BufferLayout& workspace,
                    const std::function<void(const LaunchArgs&)>& run) {
  constexpr double kElementSeconds = 1e-8;  // On one thread.
  constexpr double kRowSeconds = 1e-7;
  const double seconds = kElementSeconds * static_cast<double>(shape.elements()) +
                         kRowSeconds * static_cast<double>(shape.rows() + shape.results);
  return {
      .workspace_bytes = workspace.bytes(),
      .estimated_seconds = EstimateSeconds(problem.cost, device, 1) + seconds / device.processors,
      .launch = OnCpuStream(run)};
}

inline bool RegisterCpu(const std::string& op, const decltype(Kernel::plan)& plan) {
  return RegisterCpuKernel(op, "Threaded, with sums in float64.", plan);
}

}  // namespace kernelserve::reduction
