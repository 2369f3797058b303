// Marks that split a warpgroup's time between sections. Without KS_PROFILING they compile to
// nothing.
#pragma once

#include "kernels/backends/sections.h"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::sm90 {

#ifdef KS_PROFILING
inline constexpr bool kProfiling = true;
#else
inline constexpr bool kProfiling = false;
#endif

// Call before a launch, on the field of its parameters from which the kernel makes its clock.
inline Status BindSectionCounters(SectionCounters*& counters) {
  if constexpr (kProfiling) {
    KS_ASSIGN_OR_RETURN(counters, SectionScope::Counters());
  }
  return {};
}

class SectionClock {
 public:
  // `counters` is a kernel's parameter, and so takes no registers. It may be null.
  __device__ explicit SectionClock(SectionCounters* const& counters) : counters_(counters) {
    if constexpr (kProfiling) last_ = Now();
  }

  // The time since the last mark was spent in `section`.
  __device__ __forceinline__ void Charge(Section section) {
    if constexpr (kProfiling) {
      const uint32_t now = Now();
      const uint32_t reports = counters_ != nullptr && threadIdx.x % kWarpgroupSize == 0;
      const uint64_t address = reinterpret_cast<uint64_t>(counters_) +
                               blockIdx.x % SectionCounters::kRows * sizeof(counters_->ticks[0]) +
                               static_cast<int>(section) * sizeof(uint64_t);
      // Predicated, since a branch among running MMAs can make ptxas serialise them.
      asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.u64 [%1], %2;}"
                   :
                   : "r"(reports), "l"(address), "l"(uint64_t{now - last_}));
      last_ = now;
    }
  }

 private:
  __device__ static uint32_t Now() {
    uint32_t now;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
    return now;
  }

  SectionCounters* const& counters_;
  uint32_t last_ = 0;
};

}  // namespace kernelserve::sm90
