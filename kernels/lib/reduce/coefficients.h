// What a finished reduction gives to the pass that applies it, for host and device code.
#pragma once

#include <cmath>

#include "kernels/lib/reduce/shape.h"
#include "kernels/lib/reduce/state.h"
#include "kernels/lib/tensor_ref.h"

namespace kernelserve::reduction {

// Of one row or channel.
struct Coefficients {
  float shift = 0;
  float scale = 1;
  float offset = 0;
};

// The two formulas that use them.
struct Affine {
  KS_HOST_DEVICE static float Of(float x, Coefficients c) {
    return (x - c.shift) * c.scale + c.offset;
  }
};
struct Probability {
  KS_HOST_DEVICE static float Of(float x, Coefficients c) { return expf(x - c.shift) * c.scale; }
};

// out = formula(x) * weight + bias. Those two have an element for each position in a row, or are
// null.
struct ApplyParams {
  ReduceShape shape;
  TensorRef x, out, weight, bias;
};

// The Coefficients of every result, at the start of the workspace.
struct CoefficientArrays {
  static BufferLayout Workspace(const ReduceShape& shape) {
    BufferLayout workspace;
    workspace.Add(3 * Stride(shape) * int64_t{sizeof(float)});
    return workspace;
  }
  static int64_t Stride(const ReduceShape& shape) { return RoundUp(shape.results, kAlignment / 4); }

  CoefficientArrays(const ReduceShape& shape, const LaunchArgs& args)
      : shifts(args.workspace_at<float>(0)),
        scales(shifts + Stride(shape)),
        offsets(scales + Stride(shape)) {}

  KS_HOST_DEVICE Coefficients operator[](int64_t i) const {
    return {shifts[i], scales[i], offsets[i]};
  }
  KS_HOST_DEVICE void Put(int64_t i, Coefficients c) const {
    shifts[i] = c.shift;
    scales[i] = c.scale;
    offsets[i] = c.offset;
  }

  float* shifts;
  float* scales;
  float* offsets;
};

// Keeps the Coefficients of Probability. The log of a probability is x - shift + offset.
struct SoftmaxEpilogue {
  CoefficientArrays arrays;

  template <typename Real>
  KS_HOST_DEVICE void operator()(int64_t row, const OnlineSoftmaxOf<Real>& state) const {
    const auto sum = static_cast<float>(state.row_sum);
    arrays.Put(row, {static_cast<float>(ExpShift(state.row_max)), 1 / sum, -logf(sum)});
  }
};

}  // namespace kernelserve::reduction
