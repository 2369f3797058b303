// Integer helpers for host and device code.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define KS_HOST_DEVICE __host__ __device__
#else
#define KS_HOST_DEVICE
#endif

namespace kernelserve {

template <typename A, typename B>
KS_HOST_DEVICE constexpr auto CeilDiv(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename A, typename B>
KS_HOST_DEVICE constexpr auto RoundUp(A value, B multiple) {
  return CeilDiv(value, multiple) * multiple;
}

}  // namespace kernelserve
