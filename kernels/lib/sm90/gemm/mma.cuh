// The MmaDispatcher of kernel.cuh: one k-block's MMAs, in a shape that is chosen at run time.
//
// wgmma has its dtype, layouts and width in the opcode. A dispatcher branches to one of many
// small loops that all sum in the same registers, so that the rest of the kernel is compiled only
// once.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/lib/sm90/gemm/kernel.cuh"

namespace kernelserve::sm90::gemm {

// Reads both operands from shared memory, as CUTLASS's "SS" MMAs do.
template <typename T, Major kMajorA, Major kMajorB, int kWidth>
struct SmemMma {
  // `a` and `b` are addresses in a stage.
  __device__ __forceinline__ void operator()(Accumulators& accum, uint32_t a, uint32_t b,
                                             bool accumulate) const {
    auto& used = reinterpret_cast<float (&)[kWidth / 2]>(accum);
    MmaFence();
#pragma unroll
    for (int step = 0; step < kBlockK / 16; ++step) {
      Mma<T>(used, Operand<kMajorA>(a, kSubtileBytes).KStep(step),
             Operand<kMajorB>(b, kSubtileBytes).KStep(step), step > 0 || accumulate);
    }
    MmaCommit();
  }
};

// For a consumer that has no part in a tile.
struct NoMma {
  __device__ void operator()(Accumulators& /*accum*/, uint32_t /*a*/, uint32_t /*b*/,
                             bool /*accumulate*/) const {}
};

// Calls visit.operator()<mma_index>(), for an index from kLow to kHigh. Bisecting needs no table in
// memory, as a switch would.
template <int kLow, int kHigh, typename Visit>
__device__ __forceinline__ void Bisect(int mma_index, const Visit& visit) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  if constexpr (kLow == kHigh) {
    visit.template operator()<kLow>();
  } else if (mma_index > kMiddle) {
    Bisect<kMiddle + 1, kHigh>(mma_index, visit);
  } else {
    Bisect<kLow, kMiddle>(mma_index, visit);
  }
}

// Offers every width in both dtypes, for K-major operands and, if kAnyMajor, for the others.
template <bool kAnyMajor>
class SmemDispatcher {
 public:
  static constexpr int kFineWidths = kMaxWidth / kWidthStep;
  static constexpr int kCoarseWidths = kMaxWidth / kCoarseWidthStep;
  static constexpr int kMmaCount = 2 * (kFineWidths + (kAnyMajor ? 3 * kCoarseWidths : 0));

  SmemDispatcher(DType dtype, Major a, Major b) {
    const int majors = 2 * static_cast<int>(a) + static_cast<int>(b);
    const int f16 = dtype == DType::kF16 ? 1 : 0;
    step_log_ = std::countr_zero<unsigned>(majors == 0 ? kWidthStep : kCoarseWidthStep);
    first_ = majors == 0 ? f16 * kFineWidths
                         : 2 * kFineWidths + (2 * (majors - 1) + f16) * kCoarseWidths;
  }

  // The narrowest MMA that covers `columns`. With none it is kMmaCount, which does nothing.
  __device__ int MmaIndex(int columns) const {
    return columns > 0 ? first_ + ((columns - 1) >> step_log_) : kMmaCount;
  }

  // Calls loop(the chosen SmemMma).
  template <typename Loop>
  __device__ __forceinline__ static void DispatchMma(int mma_index, Loop& loop) {
    Bisect<0, kMmaCount>(mma_index, [&]<int kMmaIndex>() __attribute__((always_inline)) {
      if constexpr (kMmaIndex == kMmaCount) {
        loop(NoMma());
      } else {
        loop(MmaAt<kMmaIndex>());
      }
    });
  }

 private:
  // Choices are ordered by layout, then dtype, then width.
  template <int kMmaIndex>
  __device__ static auto MmaAt() {
    constexpr bool kFine = kMmaIndex < 2 * kFineWidths;
    constexpr int kWidths = kFine ? kFineWidths : kCoarseWidths;
    constexpr int kIndex = kFine ? kMmaIndex : kMmaIndex - 2 * kFineWidths;
    constexpr int kMajors = kFine ? 0 : 1 + kIndex / (2 * kWidths);
    using T = std::conditional_t<kIndex / kWidths % 2 == 1, gpu::Half, gpu::BFloat16>;
    return SmemMma<T, static_cast<Major>(kMajors / 2), static_cast<Major>(kMajors % 2),
                   (kIndex % kWidths + 1) * (kMaxWidth / kWidths)>();
  }

  int first_;
  int step_log_;
};

// Takes A through the registers, as CUTLASS's "RS" MMAs do, so that it can be converted on its way.
// `OperandA` is made from the two addresses in a stage, and has
//   Element, kSteps           the type of the MMAs, and how many make a k-block
//   Load(words, step)         from shared memory
//   Convert(words, step)      in place, to the step's fragment
//
// A warp cannot get past such an MMA until the matrix unit takes its fragment, and the fragment
// must stay put until the MMA ends. So wide MMAs go one at a time, and each hides the work on the
// next. Narrow ones hide little, and go in two groups, which have more independent work.
template <typename OperandA, int kWidth>
struct RegisterMma {
  static constexpr int kSteps = OperandA::kSteps;
  static constexpr int kGroup = kWidth > kMaxWidth / 2 ? 1 : kSteps / 2;

  // The last group's fragments, whose MMAs run on into the next k-block. ptxas would take them to
  // be in use before the loop too, keep those of every width apart, run out of registers and
  // serialise the MMAs. It does not if they start with a value that the next ones seem to need.
  uint32_t (&running)[kGroup][4];

  // No fragment is in use when this returns, so the stores between two runs have the registers.
  template <typename Loop>
  __device__ __forceinline__ static void RunIn(Loop& loop) {
    uint32_t running[kGroup][4] = {};
    loop(RegisterMma{running});
    MmaWait<0>();
  }

  // The main loop's wait frees the first group's registers.
  __device__ __forceinline__ void operator()(Accumulators& accum, uint32_t a, uint32_t b,
                                             bool accumulate) const {
    auto& used = reinterpret_cast<float (&)[kWidth / 2]>(accum);
    const OperandA operand(a, b);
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
        if (next == kSteps) Replace(running[step - first], fragments[step], b % 2);
      }
#pragma unroll
      for (int step = first; step < next; ++step) KeepInRegisters(fragments[step]);
      MmaFence();
#pragma unroll
      for (int step = first; step < next; ++step) {
        Mma<typename OperandA::Element>(used, fragments[step],
                                        KMajor(b).Offset(step / 4 * kPanelBytes).KStep(step % 4),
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

}  // namespace kernelserve::sm90::gemm
