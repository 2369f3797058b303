// Reductions over small groups of neighbouring threads, whatever the width of a warp.
#pragma once

namespace kernelserve::gpu {

// The shuffles work within aligned groups of kLanes, at most 32, on values of 4 or 8 bytes. All
// lanes of the warp must call.

// The value of the lane whose number differs from this one's in the bits of `distance`.
template <int kLanes, typename T>
__device__ inline T ShuffleXor(T value, int distance) {
#ifdef __HIP__
  return __shfl_xor(value, distance, kLanes);
#else
  return __shfl_xor_sync(~0U, value, distance, kLanes);
#endif
}

// Every lane of each aligned group of kLanes gets the result. All lanes of the warp must call.
template <int kLanes, typename T, typename Combine>
__device__ inline T LaneReduce(T value, Combine combine) {
  static_assert(kLanes <= 32 && (kLanes & (kLanes - 1)) == 0, "a group must fit in any warp");
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, ShuffleXor<kLanes>(value, distance));
  }
  return value;
}

template <int kLanes>
__device__ inline float LaneSum(float value) {
  return LaneReduce<kLanes>(value, [](float a, float b) { return a + b; });
}

template <int kLanes>
__device__ inline float LaneMax(float value) {
  return LaneReduce<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace kernelserve::gpu
