// layer_norm, rms_norm and batch_norm, as their kernels see them.
#pragma once

#include <cstdint>

#include "kernels/lib/reduce/coefficients.h"

namespace kernelserve::reduction::norm {

// Each operator has the first few of these. layer_norm and rms_norm then have `residual` and `sum`.
enum Input : uint8_t { kX, kWeight, kBias, kRunningMean, kRunningVar };
enum Output : uint8_t { kOut, kMean, kRstd, kNewRunningMean, kNewRunningVar };

// One launch. The tensors that an operator lacks, or that a call leaves out, are null.
struct Params : ApplyParams {
  float eps = 0;
  float momentum = 0;
  float* mean = nullptr;
  float* rstd = nullptr;
  TensorRef residual, sum;
  // batch_norm's, with an element for each channel. It has no ApplyParams::weight or bias.
  TensorRef channel_weight, channel_bias;
  TensorRef running_mean, running_var, new_running_mean, new_running_var;
};

enum class Kind : uint8_t { kLayer, kRms, kBatchTraining, kBatchInference };

class Norm {
 public:
  explicit Norm(const Problem& problem);

  Kind kind() const { return kind_; }
  bool per_channel() const {
    return kind_ == Kind::kBatchTraining || kind_ == Kind::kBatchInference;
  }
  // In batch_norm a row is one channel of one image. If that is a single value, a row is one
  // channel of all images instead.
  const ReduceShape& shape() const { return params_.shape; }
  // Whether the weight and the bias are f32 or have the dtype of x.
  bool has_typed_affine() const { return has_typed_affine_; }
  bool has_residual() const { return residual_ >= 0; }

  Params Bind(const LaunchArgs& args) const;

  // For a plan that reads x alone: a call of `add` then runs before it, if there is a residual.
  Result<Plan> AddResidualFirst(Plan plan, const Problem& problem, const DeviceInfo& device) const;

 private:
  Kind kind_;
  Params params_;
  Operands operands_;
  bool has_typed_affine_ = true;
  int residual_ = -1;  // The numbers of that input and of the output `sum`.
  int sum_ = -1;
};

}  // namespace kernelserve::reduction::norm
