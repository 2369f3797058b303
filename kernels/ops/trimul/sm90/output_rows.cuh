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

// Sixteen bytes of data that is read once.
__device__ inline void LoadStreaming(uint32_t (&words)[4], const uint4* global) {
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global), "l"(static_cast<uint64_t>(sm90::L2Hint::kEvictFirst)));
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

// A chunk of the residual, where x has the output's dtype. Its loads queue behind earlier stores
// for microseconds, so they start long before the sum. kRun is 4 for f32, and 8 for bf16.
template <int kRun>
class Residual {
 public:
  // There are registers for so many of a thread's two rows during the last product.
  static constexpr int kEarlyHalves = kRun / 4;

  __device__ void Fetch(const PairTile& tile, int chunk, const void* x, int d, int first_half,
                        int end_half) {
#pragma unroll
    for (int half = first_half; half < end_half; ++half) {
      const int64_t pair = tile.first + min(PairTile::Held(half), tile.pairs - 1);
      const uint4* from =
          static_cast<const uint4*>(x) + (pair * d + chunk * kChunkRows) / kRun + QuadLane();
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        // D=64 is half a chunk. The other half then repeats it, and is not stored.
        LoadStreaming(bits_[half][run], from + 4 * (d < kChunkRows ? run % (kRuns / 2) : run));
      }
    }
  }

  __device__ void AddTo(Accumulator& acc) const {
#pragma unroll
    for (int i = 0; i < 2 * kRuns * 4; ++i) {
      const int half = i / (4 * kRuns);
      const int word = i % (4 * kRuns);
      const uint32_t bits = bits_[half][word / 4][word % 4];
      if constexpr (kRun == 4) {
        acc[HeldRegister(word, half)] += __uint_as_float(bits);
      } else {
        const float2 two = gpu::Unpack2<gpu::BFloat16>(bits);
        acc[HeldRegister(2 * word, half)] += two.x;
        acc[HeldRegister(2 * word + 1, half)] += two.y;
      }
    }
  }

 private:
  static constexpr int kRuns = kChunkRows / 4 / kRun;

  uint32_t bits_[2][kRuns][4];
};

// For an x of any dtype.
template <int kRun>
__device__ inline void AddResidual(Accumulator& acc, const PairTile& tile, int chunk,
                                   const PairInput& input, int d) {
  input.WithType([&](const auto* x) {
    ForEachRun<kRun>(acc, tile, d, chunk * kChunkRows,
                     [x](float (&values)[kRun], int64_t index) { AddResidual(values, x + index); });
  });
}

template <int kRun>
__device__ inline void StoreChunk(Accumulator& acc, const PairTile& tile, int chunk,
                                  const PairOutput& output) {
  ForEachRun<kRun>(acc, tile, output.d, chunk * kChunkRows,
                   [&](const float (&values)[kRun], int64_t index) {
                     StoreStreaming(static_cast<std::byte*>(output.out) + index * (16 / kRun),
                                    OutputBits(values, output.dtype));
                   });
}

}  // namespace kernelserve::trimul
