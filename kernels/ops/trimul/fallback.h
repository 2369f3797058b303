// What keeps the f16 kernels right on inputs that f16 cannot hold.
//
// Packing looks at the weights, and the output norm looks at every pair. If either finds f16 too
// coarse, one last launch computes the whole call again in f32, in the same workspace. Otherwise
// that launch ends at once. The host never waits for the verdict.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>

#include "kernels/core/kernel.h"

namespace kernelserve::trimul {

// In the workspace. The f16 kernel zeroes it before its output norm runs.
struct FallbackState {
  // NOLINTBEGIN(google-runtime-int): the type of the GPU's 64-bit atomics.
  unsigned long long claimed;  // Work items of the f32 computation, counted over all its steps.
  unsigned long long finished;
  // NOLINTEND(google-runtime-int)
  uint32_t needed;
};

// What WithF32Fallback adds to the workspace.
inline constexpr int64_t kFallbackBytes = kAlignment;

inline constexpr float kLeastHalf = 0x1p-24F;
// The least deviation of f16 values beside which that step is harmless.
inline constexpr float kLeastDeviation = 0x1p-16F;

// Whether a pair's values of t are too coarse for the norm that divides them by their deviation:
// they are too small, or they differ in little more than their last bits. `variance` includes eps.
KS_HOST_DEVICE inline bool IsImprecise(float mean, float variance, float least_deviation) {
  return variance < least_deviation * least_deviation || 64 * variance < mean * mean;
}

// Floors for the scaled mask and for a gate. They keep a line of tiny values from becoming zeros,
// which the output norm could not tell from a masked line. Both are far below the rounding of other
// lines.
inline constexpr float kLeastMask = 0x1p-30F;
inline constexpr float kLeastGate = 0x1p-34F;

// Raises a tiny value to `least` in size, so that what it leads to is seen as small and not as
// zero.
KS_HOST_DEVICE inline float KeepNonzero(float x, float least) {
  return x != 0 && fabsf(x) < least ? copysignf(least, x) : x;
}

using F16Launch = std::function<Status(const LaunchArgs&, FallbackState*)>;

// Completes an f16 kernel's plan, which has a packing and as yet no launch.
Result<Plan> WithF32Fallback(const Problem& problem, const DeviceInfo& device, Plan plan,
                             F16Launch launch);

}  // namespace kernelserve::trimul
