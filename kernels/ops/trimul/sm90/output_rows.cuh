// Writes accumulators to the output straight from registers. The weights were packed so that each
// thread holds 16 bytes in a row (see MemoryColumn).
#pragma once

#include "kernels/ops/trimul/sm90/input_norm.cuh"

namespace kernelserve::trimul {

struct PairOutput {
  void* out;
  DType dtype;
  int d;
  bool residual;
};

template <int kRun, typename T>
__device__ inline void AddResidual(float (&values)[kRun], const T* x) {
  constexpr int kPiece = kRun * sizeof(T) > 16 ? kRun / 2 : kRun;
#pragma unroll
  for (int first = 0; first < kRun; first += kPiece) {
    const auto piece = *reinterpret_cast<const gpu::Vector<T, kPiece>*>(x + first);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[first + i] += gpu::ToFloat(piece.values[i]);
  }
}

template <typename T>
__device__ inline uint4 Pack8(const float (&values)[8]) {
  return {gpu::Pack2<T>(values[0], values[1]), gpu::Pack2<T>(values[2], values[3]),
          gpu::Pack2<T>(values[4], values[5]), gpu::Pack2<T>(values[6], values[7])};
}

__device__ inline uint4 OutputBits(const float (&values)[8], DType dtype) {
  return dtype == DType::kF16 ? Pack8<gpu::Half>(values) : Pack8<gpu::BFloat16>(values);
}

__device__ inline uint4 OutputBits(const float (&values)[4], DType /*f32*/) {
  return {__float_as_uint(values[0]), __float_as_uint(values[1]), __float_as_uint(values[2]),
          __float_as_uint(values[3])};
}

// L2 drops these first, and so keeps what it still has of t.
__device__ inline void StoreStreaming(void* global, uint4 bits) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%4], {%0,%1,%2,%3}, %5;" ::"r"(bits.x),
               "r"(bits.y), "r"(bits.z), "r"(bits.w), "l"(global),
               "l"(static_cast<uint64_t>(sm90::L2Hint::kEvictFirst))
               : "memory");
}

// Which accumulator register is the index-th value that a thread holds of its upper or lower row.
__device__ constexpr int HeldRegister(int index, int half) {
  return index / 2 * 4 + half * 2 + index % 2;
}

// Calls body(values, element index) for each of this thread's runs of kRun output values, and
// keeps what it does to them.
template <int kRun, typename Body>
__device__ inline void ForEachRun(Accumulator& acc, const PairTile& tile, int d, int first_column,
                                  Body body) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (PairTile::Held(half) >= tile.pairs) continue;
    const int64_t start =
        (tile.first + PairTile::Held(half)) * d + first_column + QuadLane() * kRun;
#pragma unroll
    for (int column = 0; column < kChunkRows; column += 4 * kRun) {
      if (column == kChunkRows / 2 && first_column + column >= d) break;  // Only D=64 ends early.
      float values[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = acc[HeldRegister(column / 4 + i, half)];
      body(values, start + column);
#pragma unroll
      for (int i = 0; i < kRun; ++i) acc[HeldRegister(column / 4 + i, half)] = values[i];
    }
  }
}

// kRun is 4 for an f32 output, and 8 for a 16-bit one.
template <int kRun>
__device__ inline void StoreChunk(Accumulator& acc, const PairTile& tile, int chunk,
                                  const PairInput& input, const PairOutput& output) {
  // All loads come before any store, which the compiler could not otherwise move them past.
  if (output.residual) {
    input.WithType([&](const auto* x) {
      ForEachRun<kRun>(
          acc, tile, output.d, chunk * kChunkRows,
          [x](float (&values)[kRun], int64_t index) { AddResidual(values, x + index); });
    });
  }
  ForEachRun<kRun>(acc, tile, output.d, chunk * kChunkRows,
                   [&](const float (&values)[kRun], int64_t index) {
                     StoreStreaming(static_cast<std::byte*>(output.out) + index * (16 / kRun),
                                    OutputBits(values, output.dtype));
                   });
}

}  // namespace kernelserve::trimul
