// The instruction set of AMD's matrix cores: 16x16x16 MFMA on waves of 64. tile.cuh describes the
// interface.
#pragma once

#include <bit>
#include <string_view>

#include "kernels/core/device.h"
#include "kernels/lib/mma/tile.cuh"
#include "kernels/lib/reduce/warp.cuh"

#ifdef KS_EMULATOR
#include "kernels/backends/emulator/matrix.h"
#endif

namespace kernelserve::mma {
namespace cdna {

#if defined(KS_EMULATOR)
using emulator::Mfma;
#elif defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
__device__ __forceinline__ void Mfma(float (&c)[4], const uint32_t (&a)[2], const uint32_t (&b)[2],
                                     bool bf16) {
  using Words = uint32_t __attribute__((ext_vector_type(2)));
  using Halves = _Float16 __attribute__((ext_vector_type(4)));
  using Shorts = int16_t __attribute__((ext_vector_type(4)));
  using Floats = float __attribute__((ext_vector_type(4)));
  const Words left = {a[0], a[1]};
  const Words right = {b[0], b[1]};
  Floats accum = {c[0], c[1], c[2], c[3]};
  accum = bf16 ? __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
                     std::bit_cast<Shorts>(left), std::bit_cast<Shorts>(right), accum, 0, 0, 0)
               : __builtin_amdgcn_mfma_f32_16x16x16f16(
                     std::bit_cast<Halves>(left), std::bit_cast<Halves>(right), accum, 0, 0, 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] = accum[i];
}
#else
// For the host's pass, and for targets that Mfma::RunsOn refuses.
__device__ inline void Mfma(float (&)[4], const uint32_t (&)[2], const uint32_t (&)[2], bool) {
  __builtin_trap();
}
#endif

#ifdef KS_EMULATOR
using emulator::AnyLane;
inline void SyncWave() { AnyLane(false); }
#else
__device__ __forceinline__ bool AnyLane(bool vote) { return __any(vote); }

// Lanes run in step, so this only keeps the compiler from moving accesses across it.
__device__ __forceinline__ void SyncWave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
#endif

}  // namespace cdna

struct Mfma {
  static constexpr std::string_view kName = "mfma";
  static constexpr std::string_view kDoc =
      "MFMA, on gfx90a, gfx942 and gfx950. Not yet run on AMD hardware.";
  static constexpr int kLanes = 64;
  static constexpr int kRows = 1;
  static constexpr int kStages = 2;  // Registers are a third.
  static constexpr int kSharedBytes = 64 << 10;

  using Fragment = OperandFragment<kRows>;
  using Accumulator = AccumulatorFragment<kRows>;

  static bool RunsOn(const DeviceInfo& device) {
    return device.arch == "gfx90a" || device.arch == "gfx942" || device.arch == "gfx950";
  }

  __device__ __forceinline__ static int Row(int /*r*/) { return threadIdx.x % kBlock; }
  __device__ __forceinline__ static int Column(int c) {
    return threadIdx.x % kLanes / kBlock * 4 + c;
  }

  template <Side kSide, bool kAcross, typename From>
  __device__ __forceinline__ static Fragment Load(const From& tile, int line, int l) {
    const unsigned row = Row(0);
    const unsigned column = Column(0);
    if constexpr (kAcross) {
      const auto at = [&](unsigned c) -> uint32_t {
        return reinterpret_cast<const uint16_t*>(
            tile.InBlock(l, line, column + c, row / kChunk))[row % kChunk];
      };
      return {{{at(0) | at(1) << 16, at(2) | at(3) << 16}}};
    } else {
      const uint2 pairs = reinterpret_cast<const uint2*>(
          tile.InBlock(line, l, row, column / kChunk))[column / 4 % 2];
      return {{{pairs.x, pairs.y}}};
    }
  }

  // MFMA gives a lane four rows of one column. With the operands swapped, that is a row's four.
  template <typename T>
  __device__ __forceinline__ static void Multiply(Accumulator& accum, const Fragment& left,
                                                  const Fragment& right) {
    cdna::Mfma(accum.values[0], right.pairs[0], left.pairs[0], std::is_same_v<T, gpu::BFloat16>);
  }

  template <typename Combine>
  __device__ __forceinline__ static float ReduceRow(float value, Combine combine) {
    value = combine(value, gpu::ShuffleXor<kLanes>(value, 16));
    return combine(value, gpu::ShuffleXor<kLanes>(value, 32));
  }

  __device__ __forceinline__ static bool Any(bool vote) { return cdna::AnyLane(vote); }
  __device__ __forceinline__ static void SyncWave() { cdna::SyncWave(); }
  __device__ __forceinline__ static float Exp2(float x) { return exp2f(x); }

  // There is no asynchronous copy that all three targets share, so chunks wait in registers.
  struct Copy {
    __device__ __forceinline__ void Start(uint4* /*to*/, Source from) {
      chunk = from.present ? *static_cast<const uint4*>(from.at) : uint4{0, 0, 0, 0};
    }
    __device__ __forceinline__ void Finish(uint4* to) const { *to = chunk; }

    uint4 chunk;
  };

  __device__ __forceinline__ static void Commit() {}

  template <int kGroupsLeft>
  __device__ __forceinline__ static void Wait() {}
};

}  // namespace kernelserve::mma
