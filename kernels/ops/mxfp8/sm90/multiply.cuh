// The multiplier that dequantises MXFP8 weights in the registers, on their way to the matrix units.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/register_product.cuh"
#include "kernels/ops/mxfp8/sm90/weights.h"

namespace kernelserve::sm90::matmul {

inline StageLayout ScaledStages(int width) {
  return StageLayout::For(kTileRows + kScaleRows, 2 * RoundUp(width, kPanelStep));
}

// For RegisterProduct. A half of the k-block is one panel of x.
class ScaledWeights {
 public:
  using Element = gpu::BFloat16;
  static constexpr int kHalfSteps = kBlockK / 16;
  static constexpr int kWidths = 1 + kMaxScaledWidth / kPanelStep;

  __device__ static constexpr int WidthAt(int choice) {
    return choice == 0 ? kWidthStep : choice * kPanelStep;
  }

  __device__ ScaledWeights(uint32_t left, uint32_t right) : left_(left), right_(right) {
    const uint32_t scales =
        right - kScaleRows * kRowBytes + ThreadScalesOffset(threadIdx.x - kWarpgroupSize);
    scales_[0] = LoadSharedWord(scales);
    scales_[1] = LoadSharedWord(scales + kRowScales);
  }

  __device__ __forceinline__ void LoadLeft(uint32_t (&fragment)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair =
          LoadSharedWord<16>(ElementPairAddress(left_, threadIdx.x % kWarpgroupSize, step, i));
      const uint32_t scale = __byte_perm(scales_[i % 2], 0, 0x4440 + step * 16 / mxfp8::kBlock);
      // One factor for both steps would overflow from scale byte 135 on.
      fragment[i] = Times(Times(AsTinyBf16(SignExtend(pair)), kTinyToWhole), ScaleAsBf16(scale));
    }
  }

  __device__ KMajor Right(int width, int step) const {
    return KMajor(right_).Offset(step / kHalfSteps * PanelBytes(width)).KStep(step % kHalfSteps);
  }

 private:
  // Two bytes to 16 bits each.
  __device__ static uint32_t SignExtend(uint32_t bytes) {
    asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(bytes));
    return bytes;
  }

  __device__ static uint32_t Times(uint32_t pair, uint32_t factors) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
    return pair;
  }

  uint32_t left_;
  uint32_t right_;
  uint32_t scales_[2];
};

struct ScaledMultiplier {
  __device__ int Choose(int columns) const {
    if (columns <= 0) return ScaledWeights::kWidths;
    return columns <= kWidthStep ? 0 : CeilDiv(columns, kPanelStep);
  }

  template <typename Loop>
  __device__ __forceinline__ static void With(int choice, Loop& loop) {
    if (choice == ScaledWeights::kWidths) return loop(NoProduct());
    RegisterProduct<ScaledWeights>{choice}.RunIn(loop);
  }
};

}  // namespace kernelserve::sm90::matmul
