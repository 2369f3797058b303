// One tile of an f32 GEMM by split products, computed by one block.
//
// Operands are split on their way from global to shared memory, so they need no workspace. A block
// has only four warps, and takes turns at splitting and multiplying. Two blocks share a
// multiprocessor, and keep its tensor cores busy between them.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/lib/mma/split.cuh"

namespace kernelserve::mma {

// An operand: `count` consecutive lines of k values. Later lines repeat the last, which spares the
// main loop a test.
struct Lines {
  const float* first;
  int64_t count;
  int k;

  __device__ __forceinline__ const float* operator()(int line) const {
    return first + min(int64_t{line}, count - 1) * k;
  }
};

// Computes sums[i][j] = the sum over l of a(i)[l] * b(j)[l], for 128 lines of a and kColumns of b.
template <int kColumnsIn>
class SplitGemm {
 public:
  static constexpr int kRows = 128;
  static constexpr int kColumns = kColumnsIn;
  static constexpr int kThreads = kRows;
  static constexpr int kBlocksPerProcessor = 2;  // A third would make the registers spill.

  struct Storage {
    union {
      // The two halves of a row are the pipeline's two stages.
      struct {
        Tile<kRows, 2 * kBlock> a[kTerms];
        Tile<kColumns, 2 * kBlock> b[kTerms];
      } terms;
      // The spare quad spreads a column over the banks.
      gpu::Quad sums[kRows][kColumns / 4 + 1];
    };
    // The accumulators leave no registers for these.
    const float* a_lines[kRows];
    const float* b_lines[kColumns];
  };

  // The time of `tiles` tiles, padding included, spread over `processors`.
  static double Seconds(double tiles, int64_t k, int processors, const DeviceInfo& device) {
    constexpr int64_t kOverheadDepth = 64;  // A tile's start and epilogue, as steps of k.
    constexpr double kShare = kSplitShareOfF32Peak * (kColumns > 64 ? 1 : 0.9);
    const double flops = 2.0 * kRows * kColumns * std::ceil(tiles / processors) *
                         static_cast<double>(RoundUp(k, kBlock) + kOverheadDepth);
    return flops * device.processors / (kShare * device.f32_flops_per_second);
  }

  // Every thread calls. It starts and ends with a barrier, and leaves the result in storage.sums.
  template <typename A, typename B>
  __device__ __forceinline__ static void Multiply(Storage& storage, const A& a, const B& b, int k) {
    __syncthreads();
    storage.a_lines[threadIdx.x] = a(threadIdx.x);
    if (threadIdx.x < kColumns) storage.b_lines[threadIdx.x] = b(threadIdx.x);
    __syncthreads();
    Accumulators accum = {};
    // Each turn fetches the k-block at `first` while it multiplies the one before.
#pragma unroll 1
    for (int first = 0;; first += kBlock) {
      const int stage = first & kBlock;
      Loader<kRows> next_a;
      Loader<kColumns> next_b;
      next_a.Fetch(storage.a_lines, first, k);
      next_b.Fetch(storage.b_lines, first, k);
      if (first > 0) Accumulate(accum, storage, stage ^ kBlock);
      if (first >= k) break;
      next_a.Store(storage.terms.a, stage);
      next_b.Store(storage.terms.b, stage);
      __syncthreads();
    }
    __syncthreads();
    if (__syncthreads_or(!Store(accum, storage))) {
      Redo(storage, k);
      __syncthreads();
    }
  }

  // Calls visit(j, sum) for the first `count` sums of line threadIdx.x of a. Neighbouring threads
  // thus write neighbouring values of an output that is [b][a].
  template <typename Visit>
  __device__ __forceinline__ static void ForEachSum(const Storage& storage, int64_t count,
                                                    const Visit& visit) {
    const auto end = static_cast<int>(min(count, int64_t{kColumns}));
#pragma unroll 1
    for (int j = 0; j < end; j += 4) {
      const gpu::Quad quad = storage.sums[threadIdx.x][j / 4];
#pragma unroll
      for (int v = 0; v < 4; ++v) {
        if (j + v < end) visit(j + v, quad.values[v]);
      }
    }
  }

 private:
  static constexpr int kWarpLines = 32;  // Of a. A warp takes all lines of b.
  using Accumulators = Sm80::Accumulator[kWarpLines / kBlock][kColumns / kBlock];

  // For a pointer that was read from memory, of which the compiler cannot tell.
  __device__ __forceinline__ static const float* InGlobal(const float* pointer) {
#ifdef __NVCC__
    __builtin_assume(__isGlobal(pointer));
#endif
    return pointer;
  }

  // A thread's share of one operand's k-block: a quad of every kStep-th line.
  template <int kLines>
  class Loader {
   public:
    __device__ __forceinline__ void Fetch(const float* const* lines, int first, int k) {
      const int l = first + static_cast<int>(Column());
      if (l >= k) return;
      const float* from[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) from[i] = InGlobal((lines + Line())[i * kStep]) + l;
      if (k % 4 == 0) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) quads_[i] = *reinterpret_cast<const gpu::Quad*>(from[i]);
        return;
      }
#pragma unroll
      for (int n = 0; n < 4 * kCount; ++n) {
        if (l + n / kCount < k)
          quads_[n % kCount].values[n / kCount] = from[n % kCount][n / kCount];
      }
    }

    template <typename Target>
    __device__ __forceinline__ void Store(Target (&tiles)[kTerms], int stage) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        StoreTerms(quads_[i], tiles, i * kStep, Line(), stage + Column());
      }
    }

   private:
    static constexpr int kStep = kThreads / 4;
    static constexpr int kCount = kLines / kStep;

    // Half a warp takes lines 0, 1, 4 and 5, which the swizzle puts in different banks.
    __device__ __forceinline__ static unsigned Line() {
      const unsigned n = threadIdx.x / 4;
      return (n & ~6U) | (n & 2) << 1 | (n & 4) >> 1;
    }
    __device__ __forceinline__ static unsigned Column() { return threadIdx.x % 4 * 4; }

    gpu::Quad quads_[kCount] = {};
  };

  __device__ __forceinline__ static unsigned WarpLine() {
    return threadIdx.x / Sm80::kLanes * kWarpLines;
  }

  __device__ __forceinline__ static void Accumulate(Accumulators& accum, const Storage& storage,
                                                    int stage) {
    const auto top = SplitFragment::Load<Side::kA>(storage.terms.a, WarpLine(), stage);
    const auto bottom = SplitFragment::Load<Side::kA>(storage.terms.a, WarpLine() + kBlock, stage);
#pragma unroll
    for (int j = 0; j < kColumns / kBlock; ++j) {
      const auto right = SplitFragment::Load<Side::kB>(storage.terms.b, j * kBlock, stage);
      MultiplySplit(accum[0][j], top, right);
      MultiplySplit(accum[1][j], bottom, right);
    }
  }

  // Returns whether all of this thread's sums can be trusted.
  __device__ __forceinline__ static bool Store(const Accumulators& accum, Storage& storage) {
    bool trusted = true;
#pragma unroll
    for (int n = 0; n < kWarpLines / kBlock * Sm80::kRows; ++n) {
      const int down = n / Sm80::kRows;
      const int r = n % Sm80::kRows;
      auto* row =
          reinterpret_cast<float2*>(storage.sums[WarpLine() + down * kBlock + Sm80::Row(r)]);
#pragma unroll
      for (int c = 0; c < kColumns / 4; c += 2) {
        const float* values = &accum[down][c / 4].values[r][c % 4];
        const float2 sums = {values[0] * kSplitUnscale, values[1] * kSplitUnscale};
        trusted &= isfinite(sums.x) & isfinite(sums.y);
        row[(c / 4 * kBlock + Sm80::Column(c % 4)) / 2] = sums;
      }
    }
    return trusted;
  }

  // Computes again, in plain f32, those of this thread's sums that cannot be trusted. The others
  // keep their bits, so that one line's NaN changes nothing in another's results.
  __device__ __forceinline__ static void Redo(Storage& storage, int k) {
    const float* a = storage.a_lines[threadIdx.x];
#pragma unroll 1
    for (int left = 0; left < kColumns; left += 32) {
      float* sums = reinterpret_cast<float*>(storage.sums[threadIdx.x]) + left;
      uint32_t redone = 0;
#pragma unroll 1
      for (int j = 0; j < 32; ++j) {
        if (isfinite(sums[j])) continue;
        redone |= 1U << j;
        sums[j] = 0;
      }
#pragma unroll 1
      for (int l = 0; l < k && redone != 0; l += 8) {
        const gpu::Quad own[2] = {FetchQuad(a, l, k), FetchQuad(a, l + 4, k)};
#pragma unroll 1
        for (uint32_t rest = redone; rest != 0; rest &= rest - 1) {
          const int j = __ffs(static_cast<int>(rest)) - 1;
          const float* line = storage.b_lines[left + j];
          const gpu::Quad other[2] = {FetchQuad(line, l, k), FetchQuad(line, l + 4, k)};
          float sum = sums[j];
#pragma unroll
          for (int v = 0; v < 8; ++v) {
            sum = fmaf(own[v / 4].values[v % 4], other[v / 4].values[v % 4], sum);
          }
          sums[j] = sum;
        }
      }
    }
  }
};

using WideSplitGemm = SplitGemm<96>;
// It wastes less on few lines of b, and splits a quarter more values for each product.
using NarrowSplitGemm = SplitGemm<64>;

// For Kernel::configs.
inline std::vector<std::string> SplitGemmNames() {
  return {gpu::TileName<WideSplitGemm>(), gpu::TileName<NarrowSplitGemm>()};
}

}  // namespace kernelserve::mma
