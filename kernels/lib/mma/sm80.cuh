// The instruction set of NVIDIA's tensor cores from sm_80 on: mma.sync, ldmatrix and cp.async.
// tile.cuh describes the interface.
#pragma once

#include <cstdlib>
#include <string_view>

#include "kernels/core/device.h"
#include "kernels/lib/mma/tile.cuh"
#include "kernels/lib/reduce/warp.cuh"

#ifdef KS_EMULATOR
#include "kernels/backends/emulator/matrix.h"
#else
#include "kernels/lib/mma/sm80_ptx.cuh"
#endif

namespace kernelserve::mma {

// The instructions, in the form in which the emulator has them too.
namespace ptx {

#ifdef KS_EMULATOR
using emulator::AnyLane;
using emulator::CommitCopies;
using emulator::CopyAsync;
using emulator::LoadMatrices;
using emulator::MmaSync;

template <int kGroupsLeft>
void WaitForCopies() {
  emulator::WaitForCopies(kGroupsLeft);
}

inline void SyncWave() { AnyLane(false); }
inline float Exp2(float x) { return exp2f(x); }
#else
using sm80::CommitCopies;

__device__ __forceinline__ void MmaSync(float (&c)[4], const uint32_t (&a)[4],
                                        const uint32_t (&b)[2], bool bf16) {
  if (bf16) {
    sm80::WarpMma<gpu::BFloat16>(c, a, b[0], b[1]);
  } else {
    sm80::WarpMma<gpu::Half>(c, a, b[0], b[1]);
  }
}

__device__ __forceinline__ void LoadMatrices(uint32_t (&out)[4], const void* row, bool transposed) {
  if (transposed) {
    sm80::LoadMatrices<true>(out, sm80::SharedAddress(row));
  } else {
    sm80::LoadMatrices<false>(out, sm80::SharedAddress(row));
  }
}

__device__ __forceinline__ void CopyAsync(void* to, const void* from, bool present) {
  sm80::CopyAsync(sm80::SharedAddress(to), from, present ? 16 : 0);
}

template <int kGroupsLeft>
__device__ __forceinline__ void WaitForCopies() {
  sm80::WaitCopies<kGroupsLeft>();
}

__device__ __forceinline__ bool AnyLane(bool vote) { return __any_sync(~0U, vote); }
__device__ __forceinline__ void SyncWave() { __syncwarp(); }
__device__ __forceinline__ float Exp2(float x) { return sm80::FastExp2(x); }
#endif

}  // namespace ptx

struct Sm80 {
  static constexpr std::string_view kName = "sm80";
  static constexpr std::string_view kDoc = "mma.sync, from sm_80 on.";
  static constexpr int kLanes = 32;
  static constexpr int kRows = 2;
  static constexpr int kStages = 4;
  static constexpr int kSharedBytes = 99 << 10;  // Of sm_86, sm_89 and sm_120.

  using Fragment = OperandFragment<kRows>;
  using Accumulator = AccumulatorFragment<kRows>;

  static bool RunsOn(const DeviceInfo& device) {
    return device.arch.starts_with("sm_") && std::strtol(&device.arch[3], nullptr, 10) >= 80;
  }

  __device__ __forceinline__ static int Row(int r) { return threadIdx.x % kLanes / 4 + 8 * r; }
  __device__ __forceinline__ static int Column(int c) {
    return threadIdx.x % 4 * 2 + c % 2 + c / 2 * 8;
  }

  // The four quarters load in the order in which mma takes this side's registers.
  template <Side kSide, bool kAcross, typename From>
  __device__ __forceinline__ static Fragment Load(const From& tile, int line, int l) {
    const unsigned quarter = threadIdx.x % kLanes / 8;
    const unsigned line_half = kSide == Side::kA ? quarter % 2 : quarter / 2;
    const unsigned depth_half = kSide == Side::kA ? quarter / 2 : quarter % 2;
    const unsigned row = threadIdx.x % 8;
    uint32_t r[4];
    ptx::LoadMatrices(r,
                      kAcross ? tile.InBlock(l, line, 8 * depth_half + row, line_half)
                              : tile.InBlock(line, l, 8 * line_half + row, depth_half),
                      kAcross);
    if constexpr (kSide == Side::kA) return {{{r[0], r[2]}, {r[1], r[3]}}};
    return {{{r[0], r[1]}, {r[2], r[3]}}};
  }

  template <typename T>
  __device__ __forceinline__ static void Multiply(Accumulator& accum, const Fragment& left,
                                                  const Fragment& right) {
    const uint32_t a[4] = {left.pairs[0][0], left.pairs[1][0], left.pairs[0][1], left.pairs[1][1]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* top = &accum.values[0][2 * half];
      float* bottom = &accum.values[1][2 * half];
      float c[4] = {top[0], top[1], bottom[0], bottom[1]};
      ptx::MmaSync(c, a, right.pairs[half], std::is_same_v<T, gpu::BFloat16>);
      top[0] = c[0];
      top[1] = c[1];
      bottom[0] = c[2];
      bottom[1] = c[3];
    }
  }

  template <typename Combine>
  __device__ __forceinline__ static float ReduceRow(float value, Combine combine) {
    return gpu::LaneReduce<4>(value, combine);
  }

  __device__ __forceinline__ static bool Any(bool vote) { return ptx::AnyLane(vote); }
  __device__ __forceinline__ static void SyncWave() { ptx::SyncWave(); }
  __device__ __forceinline__ static float Exp2(float x) { return ptx::Exp2(x); }

  struct Copy {
    __device__ __forceinline__ void Start(uint4* to, Source from) {
      ptx::CopyAsync(to, from.at, from.present);
    }
    __device__ __forceinline__ void Finish(uint4* /*to*/) const {}
  };

  __device__ __forceinline__ static void Commit() { ptx::CommitCopies(); }

  template <int kGroupsLeft>
  __device__ __forceinline__ static void Wait() {
    ptx::WaitForCopies<kGroupsLeft>();
  }
};

}  // namespace kernelserve::mma
