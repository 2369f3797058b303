// Reductions on the CPU. States are float64, and rows are split in a way that does not depend on
// the number of threads, so results repeat.
#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/registry.h"
#include "kernels/lib/cpu/row_math.h"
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

inline constexpr int64_t kColumns = 64;  // Rows that run down columns go this many at a time.

// A dense [height,width] array, of at most kColumns columns.
struct ColumnBlock {
  const float* values;
  int64_t height;
  int64_t width;
};

// These merge each column into its state.
void MergeColumns(const ColumnBlock& block, Scalar<Sum, double>* states);
void MergeColumns(const ColumnBlock& block, Scalar<SumOfSquares, double>* states);
void MergeColumns(const ColumnBlock& block, Scalar<Max, double>* states);
void MergeColumns(const ColumnBlock& block, WelfordOf<double>* states);
void MergeColumns(const ColumnBlock& block, OnlineSoftmaxOf<double>* states);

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
      std::array<State, kColumns> states;
      for (int64_t task = begin; task < end; ++task) {
        ReduceSplit(task, load, states.data(), partials, epilogue);
      }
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
  int64_t columns() const { return std::clamp<int64_t>(shape_.inner, 1, kColumns); }
  int64_t partials_per_result() const { return shape_.rows_per_result() * splits_; }

  void ReduceSplit(int64_t task, const LoadRun& load, State* states, State* partials,
                   const Epilogue& epilogue) const {
    const int64_t inner = shape_.inner;
    const int64_t tiles = CeilDiv(inner, kColumns);
    const int64_t column = task % tiles * kColumns;
    const int64_t split = task / tiles % splits_;
    const int64_t first_row = task / tiles / splits_ * inner + column;
    const int64_t width = std::min(kColumns, inner - column);
    const int64_t end = std::min(shape_.length, (split + 1) * split_length_);
    std::fill_n(states, width, State());
    Floats values;
    for (int64_t position = split * split_length_; position < end; position += kRun / width) {
      const int64_t height = std::min(kRun / width, end - position);
      const int64_t first = shape_.Index(first_row, position);
      if (width == inner) load(first, height * width, values.data());
      for (int64_t i = 0; width < inner && i < height; ++i)
        load(first + i * inner, width, &values[i * width]);
      MergeColumns({values.data(), height, width}, states);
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

// These replace each value by the formula of it.
void ApplyFormula(Affine formula, const CoefficientArrays& arrays, const RowRun& run,
                  float* values);
void ApplyFormula(Probability formula, const CoefficientArrays& arrays, const RowRun& run,
                  float* values);

template <typename Formula>
void ApplyOnCpu(const ApplyParams& p, const CoefficientArrays& arrays) {
  MapRuns(p.shape, RunsOf(p.x), p.out, [&](const RowRun& run, Floats& values) {
    ApplyFormula(Formula(), arrays, run, values.data());
    const row_math::Row row(values.data(), run.count);
    Floats others;
    const auto load = [&](TensorRef tensor) {
      ToFloats(tensor.data, tensor.dtype, run.first_position, run.count, others.data());
      return others.data();
    };
    if (p.weight.data != nullptr) row_math::MultiplyBy(row, load(p.weight));
    if (p.bias.data != nullptr) row_math::Add(row, load(p.bias));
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
