// A consumer's walk along k: wait for a stage, multiply it, and give back the one before.
#pragma once

#include <cstdint>

#include "kernels/lib/sm90/section_clock.cuh"
#include "kernels/ops/gemm/sm90/multiply.cuh"

namespace kernelserve::sm90::matmul {

template <typename Storage>
class MainLoop {
 public:
  __device__ MainLoop(Storage& shared, const StageLayout& layout, int cluster_size, int consumer,
                      SectionClock& clock)
      : clock_(clock),
        shared_(shared),
        layout_(layout),
        left_offset_(consumer * kSquareBytes),
        releases_(LaneIndex() < cluster_size) {}

  // Starts a tile's k-blocks from `begin` to `end`, and leaves the last one running. `choice` is
  // the multiplier's.
  template <typename Multiplier>
  __device__ __forceinline__ void Run(Sums& sums, int choice, int begin, int end) {
    clock_.Charge(Section::kEpilogue);
    auto loop = [&](auto multiply) __attribute__((always_inline)) {
      int block = begin;
#pragma unroll 1
      do {
        const uint32_t stage = SharedAddress(shared_.ring) + at_.stage * layout_.bytes;
        shared_.full[at_.stage].Wait(at_.parity);
        clock_.Charge(Section::kLoad);
        multiply(sums, stage + left_offset_, stage + layout_.left_bytes, block > 0);
        MmaWait<1>();
        if (block > 0) Release();
        busy_stage_ = at_.stage;
        at_.Advance(layout_);
        clock_.Charge(Section::kMma);
      } while (++block < end);
    };
    Multiplier::With(choice, loop);
  }

  // Waits for the sums.
  __device__ __forceinline__ void Drain(Sums& sums, bool holds_stage) {
    clock_.Charge(Section::kEpilogue);
    MmaWait<0>();
    KeepInRegisters(sums);
    clock_.Charge(Section::kMma);
    if (holds_stage) Release();
  }

 private:
  __device__ void Release() const {
    if (releases_) shared_.empty[busy_stage_].ArriveAt(LaneIndex());
  }

  SectionClock& clock_;
  Storage& shared_;
  const StageLayout& layout_;
  uint32_t left_offset_;
  bool releases_;  // Lane r of each warp tells block r.
  StageCursor at_;
  int busy_stage_ = 0;
};

}  // namespace kernelserve::sm90::matmul
