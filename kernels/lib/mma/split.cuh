// f32 products on NVIDIA's tensor cores, from three bf16 terms of each value: the scheme that
// cuBLAS calls BF16x9, without the three products that are below f32's last bit.
//
// Values are first multiplied by kSplitScale. Every f32, even a subnormal one, is then exactly the
// sum of three normal bf16 values, and no product that f32 could hold underflows. What overflows
// instead leaves a sum that is not finite, as Inf and NaN do. The caller redoes that sum in f32.
#pragma once

#include <cstdint>
#include <utility>

#include "kernels/lib/mma/planning.cuh"

namespace kernelserve::mma {

inline constexpr int kTerms = 3;
inline constexpr float kSplitScale = 0x1p24F;
// A unit that truncates may stop at the largest finite value where it overflows, and two such sums
// could cancel. Times this, either one makes any accumulator infinite.
inline constexpr float kOverflowGain = 4;
inline constexpr float kSplitUnscale = 1 / (kSplitScale * kSplitScale * kOverflowGain);

// Two neighbouring values as three pairs of bf16, from the largest term to the smallest.
struct TermPairs {
  uint32_t terms[kTerms];
};

__device__ __forceinline__ TermPairs SplitUnscaled(float low, float high) {
  TermPairs pairs;
#pragma unroll
  for (uint32_t& term : pairs.terms) {
    term = gpu::Pack2<gpu::BFloat16>(low, high);
    low -= __uint_as_float(term << 16);
    high -= __uint_as_float(term & 0xffff0000U);
  }
  return pairs;
}

__device__ __forceinline__ TermPairs Split(float low, float high) {
  return SplitUnscaled(low * kSplitScale, high * kSplitScale);
}

// Puts the terms of a quad at (top + row, column) of three tiles. `top` is a multiple of 8, after
// which the swizzle repeats, so a constant one costs no register.
template <typename Target>
__device__ __forceinline__ void StoreTerms(const gpu::Quad& quad, Target (&tiles)[kTerms],
                                           unsigned top, unsigned row, unsigned column) {
  const TermPairs low = Split(quad.values[0], quad.values[1]);
  const TermPairs high = Split(quad.values[2], quad.values[3]);
#pragma unroll
  for (int t = 0; t < kTerms; ++t) {
    auto* halves =
        reinterpret_cast<uint2*>(tiles[t].At(row, column / kChunk) + top * Target::kChunks);
    halves[column / 4 % 2] = uint2{low.terms[t], high.terms[t]};
  }
}

// A 16 x 16 block of an f32 operand.
struct SplitFragment {
  Sm80::Fragment terms[kTerms];

  template <Side kSide, bool kAcross = false, typename From>
  __device__ __forceinline__ static SplitFragment Load(const From (&tiles)[kTerms], int line,
                                                       int l) {
    SplitFragment fragment;
#pragma unroll
    for (int t = 0; t < kTerms; ++t) {
      fragment.terms[t] = Sm80::Load<kSide, kAcross>(tiles[t], line, l);
    }
    return fragment;
  }

  __device__ __forceinline__ static SplitFragment Of(const Sm80::Accumulator& block) {
    SplitFragment fragment;
#pragma unroll
    for (int n = 0; n < 2 * Sm80::kRows; ++n) {
      const float* values = &block.values[n / 2][n % 2 * 2];
      const TermPairs pairs = Split(values[0], values[1]);
#pragma unroll
      for (int t = 0; t < kTerms; ++t) fragment.terms[t].pairs[n / 2][n % 2] = pairs.terms[t];
    }
    return fragment;
  }
};

// Adds a·bᵀ / kSplitUnscale. Tensor cores truncate their sums, and over a long K that bias outgrows
// f32's rounding errors. So they sum only these 16 values of K, smallest terms first, and ordinary
// additions do the rest.
__device__ __forceinline__ void MultiplySplit(Sm80::Accumulator& accum, const SplitFragment& a,
                                              const SplitFragment& b) {
  Sm80::Accumulator block = {};
#pragma unroll
  for (int order = kTerms - 1; order >= 0; --order) {
#pragma unroll
    for (int t = 0; t <= order; ++t) {
      Sm80::Multiply<gpu::BFloat16>(block, a.terms[t], b.terms[order - t]);
    }
  }
#pragma unroll
  for (int n = 0; n < 4 * Sm80::kRows; ++n) {
    float& sum = accum.values[n / 4][n % 4];
    sum = fmaf(block.values[n / 4][n % 4], kOverflowGain, sum);
  }
}

// Values l to l + 3 of a line of k, whose values are `stride` apart, with zeros past its end. With
// a stride of 1 and a k that is a multiple of 4, the line must start at a multiple of 16 bytes.
__device__ __forceinline__ gpu::Quad FetchQuad(const float* line, int l, int k,
                                               int64_t stride = 1) {
  gpu::Quad quad = {};
  if (stride == 1 && k % 4 == 0) {
    if (l < k) quad = *reinterpret_cast<const gpu::Quad*>(line + l);
    return quad;
  }
#pragma unroll
  for (int v = 0; v < 4; ++v) {
    if (l + v < k) quad.values[v] = line[(l + v) * stride];
  }
  return quad;
}

// Six products take longer than one in f32 on the cards whose tensor cores are slowest.
inline constexpr double kSplitShareOfF32Peak = kShareOfF32Peak / 6;

// Registers OP.sm80_split. `kernel` gives the operator, the doc and the configurations. It goes
// before the portable kernel on cards whose tensor cores are over 12 times as fast as their f32
// arithmetic, but for the problems of which `loses` holds.
inline bool RegisterSplit(Kernel kernel, PlanFn plan, bool (*loses)(const Problem&) = nullptr) {
  kernel.priority_for = [loses](const Problem& problem, const DeviceInfo& device) {
    const bool pays =
        device.arch == "sm_80" || device.arch == "sm_90" || device.arch.starts_with("sm_10");
    return pays && (loses == nullptr || !loses(problem)) ? kPriority : kPortablePriority - 1;
  };
  kernel.name = "_split";
  return RegisterFor<Sm80>(std::move(kernel), plan);
}

}  // namespace kernelserve::mma
