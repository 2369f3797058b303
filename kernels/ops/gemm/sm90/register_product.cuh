// One k-block's MMAs with the left operand in registers, for one that needs work on its way there.
#pragma once

#include <cstdint>

#include "kernels/ops/gemm/sm90/multiply.cuh"

namespace kernelserve::sm90::matmul {

// `Left` is made from the two addresses in a stage, and has
//   Element, kSteps           the type of the MMAs, and how many make a k-block
//   Load(words, step)         from shared memory
//   Convert(words, step)      in place, to the step's fragment
//
// A warp cannot get past such an MMA until the matrix unit takes its fragment, and the fragment
// must stay put until the MMA ends. So wide MMAs go one at a time, and each hides the work on the
// next. Narrow ones hide little, and go in two groups, which have more independent work.
template <typename Left, int kWidth>
struct RegisterProduct {
  static constexpr int kSteps = Left::kSteps;
  static constexpr int kGroup = kWidth > kMaxWidth / 2 ? 1 : kSteps / 2;

  // The last group's fragments, whose MMAs run on into the next k-block. ptxas would take them to
  // be in use before the loop too, keep those of every width apart, run out of registers and
  // serialise the MMAs. It does not if they start with a value that the next ones seem to need.
  uint32_t (&running)[kGroup][4];

  // No fragment is in use when this returns, so the stores between two runs have the registers.
  template <typename Loop>
  __device__ __forceinline__ static void RunIn(Loop& loop) {
    uint32_t running[kGroup][4] = {};
    loop(RegisterProduct{running});
    MmaWait<0>();
  }

  // The main loop's wait frees the first group's registers.
  __device__ __forceinline__ void operator()(Sums& sums, uint32_t left, uint32_t right,
                                             bool accumulate) const {
    auto& used = reinterpret_cast<float (&)[kWidth / 2]>(sums);
    const Left operand(left, right);
    uint32_t fragments[kSteps][4];
#pragma unroll
    for (int step = 0; step < kGroup; ++step) operand.Load(fragments[step], step);
#pragma unroll
    for (int first = 0; first < kSteps; first += kGroup) {
      const int next = first + kGroup;
#pragma unroll
      for (int step = next; step < min(next + kGroup, kSteps); ++step) {
        operand.Load(fragments[step], step);
      }
      if (first > 0) MmaWait<1>();
#pragma unroll
      for (int step = first; step < next; ++step) {
        operand.Convert(fragments[step], step);
        if (next == kSteps) Replace(running[step - first], fragments[step], right % 2);
      }
#pragma unroll
      for (int step = first; step < next; ++step) KeepInRegisters(fragments[step]);
      MmaFence();
#pragma unroll
      for (int step = first; step < next; ++step) {
        Mma<typename Left::Element>(used, fragments[step],
                                    KMajor(right).Offset(step / 4 * kPanelBytes).KStep(step % 4),
                                    step > 0 || accumulate);
      }
      MmaCommit();
    }
  }

 private:
  // The compiler cannot tell that `zero` is 0.
  __device__ static void Replace(uint32_t (&old)[4], uint32_t (&fragment)[4], uint32_t zero) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // fragment | (old & zero)
      asm("lop3.b32 %0, %0, %1, %2, 0xf8;" : "+r"(fragment[i]) : "r"(old[i]), "r"(zero));
      old[i] = fragment[i];
    }
  }
};

}  // namespace kernelserve::sm90::matmul
