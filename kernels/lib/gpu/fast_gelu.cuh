// gelu for 16-bit results, in under half the instructions of the library's erf.
#pragma once

namespace kernelserve::gpu {

// The polynomial is a fit to log2 of the normal distribution's tail beyond |x|. The tail's relative
// error is 5e-6 up to 3, and 2e-4 up to 6. From there on the fit keeps falling.
template <typename Exp2>
__device__ inline float QuickGelu(float x, const Exp2& exp2) {
  constexpr float kFit[] = {5.37435735e-5F,
                            -8.77915649e-4F,
                            8.33699945e-3F,
                            -5.36801629e-2F,
                            -0.458681911F,
                            -1.15118468F,
                            -1};
  float power = -1.38444341e-6F;
#pragma unroll
  for (const float coefficient : kFit) power = power * fabsf(x) + coefficient;
  const float tail = exp2(power);
  return x * (x > 0 ? 1 - tail : tail);
}

}  // namespace kernelserve::gpu
