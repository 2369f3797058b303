// One k-block's MMAs with the left operand in registers, for one that needs work on its way there.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/multiply.cuh"

namespace kernelserve::sm90::matmul {

// `Operands` is made from the two addresses in a stage, and has
//   Element, kHalfSteps             the type of the MMAs, and how many make half a k-block
//   kWidths, WidthAt(choice)
//   LoadLeft(fragment, step), Right(width, step)
//
// A fragment must stay put while its MMA runs, so the halves of a k-block take turns: one is loaded
// while the other is multiplied. The main loop's wait frees the first, and the one here the second.
//
// The branch on the width is inside the loop. With a loop for each width, ptxas keeps the fragments
// of all of them at once, runs out of registers, and serialises the MMAs.
template <typename Operands>
struct RegisterProduct {
  int choice;

  // No fragment is in use when this returns, so the stores between two runs have the registers.
  template <typename Loop>
  __device__ __forceinline__ void RunIn(Loop& loop) const {
    loop(*this);
    MmaWait<0>();
  }

  __device__ __forceinline__ void operator()(Sums& sums, uint32_t left, uint32_t right,
                                             bool accumulate) const {
    constexpr int kSteps = Operands::kHalfSteps;
    const Operands operands(left, right);
#pragma unroll
    for (int first = 0; first < 2 * kSteps; first += kSteps) {
      if (first > 0) MmaWait<1>();
      uint32_t fragments[kSteps][4];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) operands.LoadLeft(fragments[i], first + i);
#pragma unroll
      for (auto& fragment : fragments) KeepInRegisters(fragment);
      Bisect<0, Operands::kWidths - 1>(choice, [&]<int kChoice>() __attribute__((always_inline)) {
        constexpr int kWidth = Operands::WidthAt(kChoice);
        auto& used = reinterpret_cast<float (&)[kWidth / 2]>(sums);
        MmaFence();
#pragma unroll
        for (int i = 0; i < kSteps; ++i) {
          Mma<typename Operands::Element>(used, fragments[i], operands.Right(kWidth, first + i),
                                          first + i > 0 || accumulate);
        }
        MmaCommit();
      });
    }
  }
};

}  // namespace kernelserve::sm90::matmul
