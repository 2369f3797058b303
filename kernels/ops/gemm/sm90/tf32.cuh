// The MMA dispatcher for f32 operands as TF32. A k-block has the bytes of a 16-bit one, and takes
// as long.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/gemm/mma.cuh"
#include "kernels/ops/gemm/sm90/tf32_layout.h"

namespace kernelserve::sm90::gemm {

// For RegisterMma.
class TransposedFloats {
 public:
  using Element = float;
  static constexpr int kSteps = kTf32Depth / kTf32StepDepth;

  __device__ TransposedFloats(uint32_t a, uint32_t /*b*/) : a_(a) {}

  __device__ __forceinline__ void Load(uint32_t (&words)[4], int step) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) words[j] = LoadSharedWord(Tf32LoadAddress(a_, Thread(), step, j));
  }

  __device__ __forceinline__ static void Convert(uint32_t (&words)[4], int /*step*/) {
    const uint32_t loaded[] = {words[0], words[1], words[2], words[3]};
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = LoadsCrosswise(Thread()) ? loaded[i ^ 2] : loaded[i];
  }

 private:
  __device__ static int Thread() { return threadIdx.x % kWarpgroupSize; }

  uint32_t a_;
};

// Operand B must be K-major.
class Tf32Dispatcher {
 public:
  Tf32Dispatcher(DType /*dtype*/, Major a, Major /*b*/) : first_(a == Major::kK ? 0 : kWidths) {}

  __device__ int MmaIndex(int columns) const {
    return columns > 0 ? first_ + (columns - 1) / kTf32WidthStep : kMmaCount;
  }

  template <typename Loop>
  __device__ __forceinline__ static void DispatchMma(int mma_index, Loop& loop) {
    if (mma_index == kMmaCount) return loop(NoMma());
    Bisect<0, kMmaCount - 1>(mma_index, [&]<int kMmaIndex>() __attribute__((always_inline)) {
      constexpr int kWidth = (kMmaIndex % kWidths + 1) * kTf32WidthStep;
      if constexpr (kMmaIndex < kWidths) {
        loop(SmemMma<float, Major::kK, Major::kK, kWidth>());
      } else {
        RegisterMma<TransposedFloats, kWidth>::RunIn(loop);
      }
    });
  }

 private:
  static constexpr int kWidths = kMaxWidth / kTf32WidthStep;
  static constexpr int kMmaCount = 2 * kWidths;

  int first_;
};

}  // namespace kernelserve::sm90::gemm
