// The weights as the caller gave them, for the kernels that pack and check them.
#pragma once

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/core/kernel.h"
#include "kernels/ops/trimul/op.h"

namespace kernelserve::trimul {

struct RawWeights {
  const void* data[kInputCount] = {};
  DType dtypes[kInputCount];
  int d, h, gate_width;

  explicit RawWeights(const Problem& problem)
      : d(problem.input(kX).dim(-1)),
        h(problem.input(kLeftProjWeight).dim(0)),
        gate_width(problem.input(kOutGateWeight).dim(0)) {
    for (int i = 0; i < kInputCount; ++i)
      dtypes[i] = problem.inputs[i].value_or(TensorSpec()).dtype;
  }
  RawWeights Bind(const LaunchArgs& args) const {
    RawWeights bound = *this;
    std::copy_n(args.inputs.begin(), kInputCount, bound.data);
    return bound;
  }
  // For Packing::inputs.
  static std::vector<int> Inputs() {
    std::vector<int> inputs;
    for (int i = kNormWeight; i < kInputCount; ++i) inputs.push_back(i);
    return inputs;
  }
  // Of all linear layers.
  KS_HOST_DEVICE int rows() const { return 4 * h + gate_width + d; }
  // An absent bias is zero.
  __device__ float operator()(int input, int64_t index) const {
    return data[input] == nullptr ? 0 : gpu::LoadFloat(data[input], dtypes[input], index);
  }
};

}  // namespace kernelserve::trimul
