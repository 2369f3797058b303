// The multiplier for f32 factors as TF32. A k-block has the bytes of a 16-bit one, and takes as
// long.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/register_product.cuh"
#include "kernels/ops/gemm/sm90/tf32_layout.h"

namespace kernelserve::sm90::matmul {

// For RegisterProduct.
class TransposedFloats {
 public:
  using Element = float;
  static constexpr int kHalfSteps = kTf32Depth / kTf32StepDepth / 2;
  static constexpr int kWidths = kMaxWidth / kTf32WidthStep;

  __device__ static constexpr int WidthAt(int choice) { return (choice + 1) * kTf32WidthStep; }

  __device__ TransposedFloats(uint32_t left, uint32_t right) : left_(left), right_(right) {}

  __device__ __forceinline__ void LoadLeft(uint32_t (&fragment)[4], int step) const {
    const int thread = threadIdx.x % kWarpgroupSize;
    uint32_t loaded[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) loaded[j] = LoadSharedWord(Tf32LoadAddress(left_, thread, step, j));
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = LoadsCrosswise(thread) ? loaded[i ^ 2] : loaded[i];
  }

  __device__ KMajor Right(int /*width*/, int step) const { return KMajor(right_).KStep(step); }

 private:
  uint32_t left_;
  uint32_t right_;
};

// The right operand must be K-major.
class Tf32Multiplier {
 public:
  Tf32Multiplier(DType /*dtype*/, Major left, Major /*right*/)
      : first_(left == Major::kK ? 0 : kWidths) {}

  __device__ int Choose(int columns) const {
    return columns > 0 ? first_ + (columns - 1) / kTf32WidthStep : kChoices;
  }

  template <typename Loop>
  __device__ __forceinline__ static void With(int choice, Loop& loop) {
    if (choice == kChoices) return loop(NoProduct());
    if (choice >= kWidths) return RegisterProduct<TransposedFloats>{choice - kWidths}.RunIn(loop);
    Bisect<0, kWidths - 1>(choice, [&]<int kChoice>() __attribute__((always_inline)) {
      loop(BlockProduct<float, Major::kK, Major::kK, TransposedFloats::WidthAt(kChoice)>());
    });
  }

 private:
  static constexpr int kWidths = TransposedFloats::kWidths;
  static constexpr int kChoices = 2 * kWidths;

  int first_;
};

}  // namespace kernelserve::sm90::matmul
