// One k-block's MMAs, in a shape that is chosen at run time.
//
// wgmma has its dtype, layouts and width in the opcode. A multiplier branches to one of many small
// loops that all sum in the same registers, so that the rest of the kernel is compiled only once.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/gemm/sm90/pipeline.cuh"

namespace kernelserve::sm90::matmul {

inline constexpr int kSums = kMaxWidth / 2;  // Per thread.
using Sums = float[kSums];

template <typename T, Major kLeft, Major kRight, int kWidth>
struct BlockProduct {
  // `left` and `right` are addresses in a stage.
  __device__ __forceinline__ void operator()(Sums& sums, uint32_t left, uint32_t right,
                                             bool accumulate) const {
    auto& used = reinterpret_cast<float (&)[kWidth / 2]>(sums);
    MmaFence();
#pragma unroll
    for (int step = 0; step < kBlockK / 16; ++step) {
      Mma<T>(used, Operand<kLeft>(left, kSquareBytes).KStep(step),
             Operand<kRight>(right, kSquareBytes).KStep(step), step > 0 || accumulate);
    }
    MmaCommit();
  }
};

// For a consumer that has no part in a tile.
struct NoProduct {
  __device__ void operator()(Sums& /*sums*/, uint32_t /*left*/, uint32_t /*right*/,
                             bool /*accumulate*/) const {}
};

// Calls visit.operator()<choice>(), for a choice from kLow to kHigh. Bisecting needs no table in
// memory, as a switch would.
template <int kLow, int kHigh, typename Visit>
__device__ __forceinline__ void Bisect(int choice, const Visit& visit) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  if constexpr (kLow == kHigh) {
    visit.template operator()<kLow>();
  } else if (choice > kMiddle) {
    Bisect<kMiddle + 1, kHigh>(choice, visit);
  } else {
    Bisect<kLow, kMiddle>(choice, visit);
  }
}

// Offers every width in both dtypes, for K-major operands and, if kAnyMajor, for the others.
template <bool kAnyMajor>
class Multiplier {
 public:
  static constexpr int kFineWidths = kMaxWidth / kWidthStep;
  static constexpr int kCoarseWidths = kMaxWidth / kCoarseWidthStep;
  static constexpr int kChoices = 2 * (kFineWidths + (kAnyMajor ? 3 * kCoarseWidths : 0));

  Multiplier(DType dtype, Major left, Major right) {
    const int majors = 2 * static_cast<int>(left) + static_cast<int>(right);
    const int f16 = dtype == DType::kF16 ? 1 : 0;
    step_log_ = std::countr_zero<unsigned>(majors == 0 ? kWidthStep : kCoarseWidthStep);
    first_ = majors == 0 ? f16 * kFineWidths
                         : 2 * kFineWidths + (2 * (majors - 1) + f16) * kCoarseWidths;
  }

  // The narrowest product that covers `columns`. With none it is kChoices, which does nothing.
  __device__ int Choose(int columns) const {
    return columns > 0 ? first_ + ((columns - 1) >> step_log_) : kChoices;
  }

  // Calls loop(the chosen BlockProduct).
  template <typename Loop>
  __device__ __forceinline__ static void With(int choice, Loop& loop) {
    Bisect<0, kChoices>(choice, [&]<int kChoice>() __attribute__((always_inline)) {
      if constexpr (kChoice == kChoices) {
        loop(NoProduct());
      } else {
        loop(ProductAt<kChoice>());
      }
    });
  }

 private:
  // Choices are ordered by layout, then dtype, then width.
  template <int kChoice>
  __device__ static auto ProductAt() {
    constexpr bool kFine = kChoice < 2 * kFineWidths;
    constexpr int kWidths = kFine ? kFineWidths : kCoarseWidths;
    constexpr int kIndex = kFine ? kChoice : kChoice - 2 * kFineWidths;
    constexpr int kMajors = kFine ? 0 : 1 + kIndex / (2 * kWidths);
    using T = std::conditional_t<kIndex / kWidths % 2 == 1, gpu::Half, gpu::BFloat16>;
    return BlockProduct<T, static_cast<Major>(kMajors / 2), static_cast<Major>(kMajors % 2),
                        (kIndex % kWidths + 1) * (kMaxWidth / kWidths)>();
  }

  int first_;
  int step_log_;
};

}  // namespace kernelserve::sm90::matmul
