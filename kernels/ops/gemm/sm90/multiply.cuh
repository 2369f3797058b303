// One k-block's MMAs, in a shape that is chosen at run time.
//
// wgmma has its dtype, layouts and width in the opcode. Branching to the right one inside the
// loop costs nothing, as the previous k-block is still running, and lets one kernel serve all.
#pragma once

#include <cstdint>

#include "kernels/backends/sm90/wgmma.cuh"
#include "kernels/ops/gemm/sm90/pipeline.cuh"

namespace kernelserve::sm90::matmul {

inline constexpr int kSums = kMaxWidth / 2;  // Per thread.
using Sums = float[kSums];

// The addresses of a consumer's operands in a stage.
struct StageOperands {
  uint32_t left;
  uint32_t right;
  bool accumulate;
};

template <typename T, Major kLeft, Major kRight, int kWidth>
__device__ __forceinline__ void MultiplyAs(Sums& sums, const StageOperands& stage) {
  const Operand<kLeft> left(stage.left, kSquareBytes);
  const Operand<kRight> right(stage.right, kSquareBytes);
  auto& used = reinterpret_cast<float (&)[kWidth / 2]>(sums);
  MmaFence();
#pragma unroll
  for (int step = 0; step < kBlockK / 16; ++step) {
    Mma<T>(used, left.KStep(step), right.KStep(step), step > 0 || stage.accumulate);
  }
  MmaCommit();
}

// Takes the narrowest multiple of kStep in [kLow, kHigh] that covers `columns`.
template <typename T, Major kLeft, Major kRight, int kStep, int kLow = kStep, int kHigh = kMaxWidth>
__device__ __forceinline__ void MultiplyCovering(Sums& sums, const StageOperands& stage,
                                                 int columns) {
  if constexpr (kLow == kHigh) {
    MultiplyAs<T, kLeft, kRight, kLow>(sums, stage);
  } else {
    constexpr int kMiddle = (kLow + kHigh) / 2 / kStep * kStep;
    if (columns > kMiddle) {
      MultiplyCovering<T, kLeft, kRight, kStep, kMiddle + kStep, kHigh>(sums, stage, columns);
    } else {
      MultiplyCovering<T, kLeft, kRight, kStep, kLow, kMiddle>(sums, stage, columns);
    }
  }
}

// For K-major operands.
struct KMajorMultiplier {
  bool f16;

  __device__ __forceinline__ void Multiply(Sums& sums, const StageOperands& stage,
                                           int columns) const {
    if (f16) {
      MultiplyCovering<gpu::Half, Major::kK, Major::kK, kWidthStep>(sums, stage, columns);
    } else {
      MultiplyCovering<gpu::BFloat16, Major::kK, Major::kK, kWidthStep>(sums, stage, columns);
    }
  }
};

struct AnyMajorMultiplier {
  bool f16;
  Major left;
  Major right;

  __device__ __forceinline__ void Multiply(Sums& sums, const StageOperands& stage,
                                           int columns) const {
    using enum Major;
    if (left == kK && right == kK) {
      KMajorMultiplier{f16}.Multiply(sums, stage, columns);
    } else if (left == kK) {
      MultiplyIn<kK, kMN>(sums, stage, columns);
    } else if (right == kK) {
      MultiplyIn<kMN, kK>(sums, stage, columns);
    } else {
      MultiplyIn<kMN, kMN>(sums, stage, columns);
    }
  }

 private:
  template <Major kLeft, Major kRight>
  __device__ __forceinline__ void MultiplyIn(Sums& sums, const StageOperands& stage,
                                             int columns) const {
    if (f16) {
      MultiplyCovering<gpu::Half, kLeft, kRight, kCoarseWidthStep>(sums, stage, columns);
    } else {
      MultiplyCovering<gpu::BFloat16, kLeft, kRight, kCoarseWidthStep>(sums, stage, columns);
    }
  }
};

}  // namespace kernelserve::sm90::matmul
