// Quantising activations on a GPU.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/quantized/format.h"

namespace kernelserve::quantized {

// Takes the values of one block to E4M3, given their largest magnitude.
class Encoder {
 public:
  __device__ explicit Encoder(float largest)
      : scale_(ActivationScale(largest)),
        inverse_(1 / scale_),
        inverse_rest_(fmaf(-inverse_, scale_, 1) * inverse_) {}

  __device__ float scale() const { return scale_; }

  __device__ uint16_t operator()(float low, float high) const {
    return gpu::PackE4M3(Divide(low), Divide(high));
  }

 private:
  // An inverse in one f32 would miss the ties between two elements, which 16-bit values often hit.
  __device__ float Divide(float value) const {
    return fmaf(value, inverse_, value * inverse_rest_);
  }

  float scale_;
  float inverse_;
  float inverse_rest_;
};

}  // namespace kernelserve::quantized
