// The Hopper GEMM's MmaDispatcher for MXFP8 weights, which it dequantises in the registers.
#pragma once

#include <cstdint>

#include "kernels/lib/mxfp8/sm90/weights.h"
#include "kernels/lib/sm90/gemm/mma.cuh"

namespace kernelserve::sm90::gemm {

inline StageLayout ScaledStages(int width) {
  const int panels = PanelsFor(width);
  return StageLayout::For(panels * kTileRows * kBlockK / kRowBytes + kScaleRows,
                          (panels - 1) * kPanelBytes / kRowBytes + width);
}

// Calls visit.operator()<PanelsFor(width)>().
template <typename Visit>
Status WithPanels(int width, const Visit& visit) {
  return PanelsFor(width) == 1 ? visit.template operator()<1>()
                               : visit.template operator()<kDeepPanels>();
}

__device__ inline uint32_t TimesBf16(uint32_t pair, uint32_t factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

// For RegisterMma. With kUsual, no scale may be above kGreatestUsualScale.
template <int kPanels, bool kUsual>
class ScaledWeights {
 public:
  using Element = gpu::BFloat16;
  static constexpr int kDepth = kPanels * kBlockK;
  static constexpr int kSteps = kDepth / 16;

  // The main loop's `a` is for rows of 16-bit values, so both places follow from `b`.
  __device__ ScaledWeights(uint32_t /*a*/, uint32_t b) {
    const uint32_t scales = b - kScaleRows * kRowBytes;
    elements_ = scales - kTileRows * kDepth;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      scales_[panel] = LoadSharedWord(scales + panel * kTileScales + ThreadScalesOffset(Thread()));
    }
  }

  __device__ __forceinline__ void Load(uint32_t (&words)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = LoadSharedWord<16>(ElementPairAddress(elements_, kDepth, Thread(), step, i));
    }
  }

  __device__ __forceinline__ void Convert(uint32_t (&words)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t scale =
          __byte_perm(scales_[step * 16 / kBlockK], 0, 0x4440 + ThreadScaleByte(step, i));
      const uint32_t tiny = AsTinyBf16(SignExtend(words[i]));
      words[i] = kUsual ? TimesBf16(tiny, ScaleAsBf16(scale + kTinyShift))
                        : TimesBf16(TimesBf16(tiny, kTinyToWhole), ScaleAsBf16(scale));
    }
  }

 private:
  __device__ static int Thread() { return threadIdx.x - kWarpgroupSize; }

  // Two bytes to 16 bits each.
  __device__ static uint32_t SignExtend(uint32_t bytes) {
    asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(bytes));
    return bytes;
  }

  uint32_t elements_;
  uint32_t scales_[kPanels];
};

// Weights with usual scales have a loop for each width. Others have a few, which keeps the compile
// time down.
template <int kPanels>
class ScaledDispatcher {
 public:
  ScaledDispatcher(const void* packed_scales, const mxfp8::Layout& w)
      : unusual_(reinterpret_cast<const int*>(static_cast<const char*>(packed_scales) +
                                              UnusualFlagOffset(w))) {}

  __device__ int MmaIndex(int columns) const {
    const bool unusual = __ldg(unusual_) != 0;
    if (columns <= 0) return kMmaCount;
    return unusual ? kFineWidths + (columns - 1) / kCoarseWidthStep : (columns - 1) / kWidthStep;
  }

  template <typename Loop>
  __device__ __forceinline__ static void DispatchMma(int mma_index, Loop& loop) {
    if (mma_index == kMmaCount) return loop(NoMma());
    Bisect<0, kMmaCount - 1>(mma_index, [&]<int kMmaIndex>() __attribute__((always_inline)) {
      constexpr bool kUsual = kMmaIndex < kFineWidths;
      constexpr int kWidth =
          kUsual ? (kMmaIndex + 1) * kWidthStep : (kMmaIndex - kFineWidths + 1) * kCoarseWidthStep;
      RegisterMma<ScaledWeights<kPanels, kUsual>, kWidth>::RunIn(loop);
    });
  }

 private:
  static constexpr int kFineWidths = kWidest<kPanels> / kWidthStep;
  static constexpr int kMmaCount = kFineWidths + kWidest<kPanels> / kCoarseWidthStep;

  const int* unusual_;
};

}  // namespace kernelserve::sm90::gemm
