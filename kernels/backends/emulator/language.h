// The part of CUDA's language that portable kernels may use, as plain C++. The build includes it
// ahead of each of their sources.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/backends/emulator/block.h"
#include "kernels/backends/emulator/shared_memory.h"

// NOLINTBEGIN: CUDA chooses these names.
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ thread_local

#define threadIdx (::kernelserve::emulator::place.thread)
#define blockIdx (::kernelserve::emulator::place.block)
#define blockDim (::kernelserve::emulator::place.block_size)
#define gridDim (::kernelserve::emulator::place.grid_size)
#define warpSize (::kernelserve::emulator::place.wave_width)

#define KS_VECTOR_TYPES(name, T)                             \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
KS_VECTOR_TYPES(float, float)
KS_VECTOR_TYPES(uint, unsigned)
#undef KS_VECTOR_TYPES

inline void __syncthreads() { kernelserve::emulator::Barrier(false); }
inline int __syncthreads_or(int vote) { return kernelserve::emulator::Barrier(vote != 0).yes > 0; }
inline void __threadfence() {}

namespace kernelserve::emulator {

// The bits of the wave's lane number `source`; all ones, which is NaN, if that takes no part.
uint64_t ShuffleBits(uint64_t bits, int source);

}  // namespace kernelserve::emulator

template <typename T>
T __shfl_sync(unsigned /*mask*/, T value, int lane, int width) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= sizeof(uint64_t));
  const int group = static_cast<int>(threadIdx.x) & (warpSize - 1) & -width;
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = kernelserve::emulator::ShuffleBits(bits, group + (lane & (width - 1)));
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int width) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x) ^ distance, width);
}

// Threads take turns only where they wait, so any update is atomic.
#define KS_ATOMIC(name, updated)                        \
  template <typename T>                                 \
  T name(T* at, std::type_identity_t<T> value) {        \
    return std::exchange(*at, static_cast<T>(updated)); \
  }
KS_ATOMIC(atomicAdd, *at + value)
KS_ATOMIC(atomicExch, value)
KS_ATOMIC(atomicMin, std::min(*at, value))
KS_ATOMIC(atomicMax, std::max(*at, value))
#undef KS_ATOMIC

template <typename T>
T atomicCAS(T* at, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return *at == expected ? std::exchange(*at, value) : *at;
}

// One type for both, as HIP has no mixed forms.
template <typename T>
T min(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmin(a, b);
  return std::min(a, b);
}

template <typename T>
T max(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmax(a, b);
  return std::max(a, b);
}

using std::isfinite;
using std::isinf;
using std::isnan;
using std::signbit;

// The C library declares these names for itself.
#define __expf(x) expf(x)
#define __logf(x) logf(x)
#define rsqrtf(x) (1 / sqrtf(x))

inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }

inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
// NOLINTEND
