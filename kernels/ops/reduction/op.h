// Reductions, softmax, the norms and the losses, as their kernels see them: a few jobs each.
//
// A job sees its input as [outer, length, inner], where a line runs along the length. It gathers a
// statistic of each group of lines, publishes what follows from it, and maps each element through
// its group's Norm. It may skip either end.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/core/kernel.h"
#include "kernels/lib/axis.h"
#include "kernels/lib/id_range.h"

namespace kernelserve::reduction {

inline constexpr std::array kOperators = {"sum",        "mean",       "max",
                                          "softmax",    "layer_norm", "rms_norm",
                                          "batch_norm", "mse_loss",   "cross_entropy"};

// The inputs and outputs of the norms; each has the first few.
enum NormInput : uint8_t { kX, kWeight, kBias, kRunningMean, kRunningVar };
enum NormOutput : uint8_t { kOut, kMean, kRstd, kNewRunningMean, kNewRunningVar };
// Those of the losses.
inline constexpr int kTarget = 1;
inline constexpr int kGrad = 1;

enum class Statistic : uint8_t {
  kNone,   // The job only maps.
  kGiven,  // batch_norm's running mean and variance.
  kSum,
  kSquares,  // Their sum.
  kMax,
  kMoments,  // The mean, and the sum of squared deviations.
  kSoftmax,  // The maximum, and the sum of exp(x - maximum).
};

enum class Formula : uint8_t {
  kAffine,  // (x - shift)·scale + offset
  kExp,     // exp(x - shift)·scale
  kSquare,
};

// An input, an output or a piece of the workspace.
struct Array {
  enum class Place : uint8_t { kAbsent, kInput, kOutput, kWorkspace };

  Place place = Place::kAbsent;
  DType dtype = DType::kF32;
  int64_t at = 0;        // The index among inputs or outputs, or the offset.
  void* data = nullptr;  // Set for one launch.

  KS_HOST_DEVICE bool present() const { return place != Place::kAbsent; }
  KS_HOST_DEVICE float* floats() const { return static_cast<float*>(data); }
};

struct Job {
  Statistic statistic = Statistic::kNone;
  Formula formula = Formula::kAffine;
  AxisView view;
  int64_t groups = 0;  // Line i is in group i % groups. Only batch_norm has more lines than groups.

  Array x;
  Array subtracted;  // From x, element by element.

  // A sum is divided by both of these, and so is a mapped gradient.
  float divisor = 1;
  Array counted_divisor;
  float eps = 0;

  // For each position along a line, or with batch_norm for each group.
  bool affine_by_group = false;
  Array weight, bias;
  float momentum = 0;
  Array running_mean, running_var;
  // cross_entropy: each group's class.
  IdRange classes;
  Array target;

  // Results for each group. `counted` is 1 where the target is not ignored, and else 0.
  Array reduced, counted, mean, rstd, new_running_mean, new_running_var;
  // Each group's Norm, on its way from the statistic to the map.
  Array shifts, scales, offsets;
  Array mapped;

  KS_HOST_DEVICE int64_t lines() const { return view.outer * view.inner; }
  KS_HOST_DEVICE int64_t elements() const { return lines() * view.length; }
  KS_HOST_DEVICE bool gathers() const { return statistic > Statistic::kGiven; }
  KS_HOST_DEVICE int64_t lines_per_group() const { return groups == 0 ? 0 : lines() / groups; }

  // Whether the map has the dtype of x, and the weight and the bias have that or f32.
  bool has_one_dtype() const {
    const auto fits = [&](const Array& array) {
      return !array.present() || array.dtype == x.dtype || array.dtype == DType::kF32;
    };
    return (!mapped.present() || mapped.dtype == x.dtype) && fits(weight) && fits(bias);
  }
};

// To be run in order. A kernel adds its own pieces to `workspace`.
struct Jobs {
  std::vector<Job> jobs;
  BufferLayout workspace;
};

Jobs JobsOf(const Problem& problem);
// `job` with the pointers of one launch.
Job Bind(Job job, const LaunchArgs& args);

// The axes that the operator works along, from the first to before the second.
Result<std::pair<int, int>> AxesOf(const Problem& problem);
// batch_norm: whether the statistics are the batch's own.
bool IsTraining(const Problem& problem);

}  // namespace kernelserve::reduction
