// Sixteen rows of a pair representation in a warp's registers, from the load to the store.
//
// They lie as an accumulator does (see wgmma.cuh), so a sublayer's last product can add to them in
// place, and the next sublayer can start from them without a trip to memory. The channels are
// permuted, so that each thread moves 16 bytes at a time with no pass through shared memory.
// Weights must be permuted to match, by RowChannel.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/tensor_ref.h"

namespace kernelserve::sm90 {

// The channel in an accumulator's column, where 16 bytes hold `vector` channels.
KS_HOST_DEVICE constexpr int RowChannel(int column, int vector) {
  const int within = column % (4 * vector);
  return column - within + within % 8 / 2 * vector + within / 8 * 2 + within % 2;
}

// A LayerNorm's parameters in shared memory, in the order of the columns.
template <int kChannels>
struct NormTable {
  float4 by_pair[kChannels / 2];  // Two weights, then their biases.

  // For all threads of a block, before a barrier.
  __device__ void Fill(TensorRef weight, TensorRef bias, int vector) {
    const auto load = [](TensorRef from, int channel) {
      return from.data != nullptr ? gpu::LoadFloat(from.data, from.dtype, channel) : 0;
    };
    for (int pair = threadIdx.x; pair < kChannels / 2; pair += blockDim.x) {
      const int c = RowChannel(2 * pair, vector);
      by_pair[pair] = {load(weight, c), load(weight, c + 1), load(bias, c), load(bias, c + 1)};
    }
  }
};

// A thread holds a quarter of two rows: half 0 is row lane/4, and half 1 is eight rows on. T is
// float or BFloat16.
template <typename T, int kChannels>
struct PairRows {
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kSteps = kChannels / 16;

  float values[kChannels / 2];

  __device__ void Load(const T* const (&rows)[2]) {
    uint4 loaded[2][kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        loaded[half][v] = __ldcg(reinterpret_cast<const uint4*>(rows[half]) + 4 * v + QuadLane());
      }
    }
#pragma unroll
    for (int i = 0; i < kChannels / 4; ++i) {
      const uint4& bits = loaded[i % 2][i / kVector];
      const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
      const int pair = i % kVector / 2;
      if constexpr (sizeof(T) == 4) {
        values[2 * i] = __uint_as_float(words[2 * pair]);
        values[2 * i + 1] = __uint_as_float(words[2 * pair + 1]);
      } else {
        values[2 * i] = __uint_as_float(words[pair] << 16);
        values[2 * i + 1] = __uint_as_float(words[pair] & 0xffff0000U);
      }
    }
  }

  __device__ void Store(int half, T* row) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = 2 * kVector * v + 2 * half;
        if constexpr (sizeof(T) == 4) {
          words[i] = __float_as_uint(values[first + i / 2 * 4 + i % 2]);
        } else {
          words[i] = gpu::Pack2<T>(values[first + 4 * i], values[first + 4 * i + 1]);
        }
      }
      reinterpret_cast<uint4*>(row)[4 * v + QuadLane()] = {words[0], words[1], words[2], words[3]};
    }
  }

  // The rows' LayerNorm, as A fragments of bf16.
  __device__ void Normalize(uint32_t (&fragments)[kSteps][4], const NormTable<kChannels>& table,
                            float eps) const {
    float scale[2];
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float mean = Mean(half, [](float sum, float x) { return sum + x; });
      const float variance =
          Mean(half, [&](float sum, float x) { return fmaf(x - mean, x - mean, sum); });
      scale[half] = rsqrtf(variance + eps);
      shift[half] = -mean * scale[half];
    }
#pragma unroll
    for (int j = 0; j < kChannels / 8; ++j) {
      const float4 norm = table.by_pair[4 * j + QuadLane()];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float low = fmaf(values[4 * j + 2 * half], scale[half], shift[half]);
        const float high = fmaf(values[4 * j + 2 * half + 1], scale[half], shift[half]);
        fragments[j / 2][j % 2 * 2 + half] =
            gpu::Pack2<gpu::BFloat16>(fmaf(low, norm.x, norm.z), fmaf(high, norm.y, norm.w));
      }
    }
  }

 private:
  static constexpr int kVectors = kChannels / 4 / kVector;  // A thread's, in one row.

  __device__ static int QuadLane() { return threadIdx.x % 4; }

  template <typename Add>
  __device__ float Mean(int half, Add add) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kChannels / 4; ++i) {
      sums[i % 4] = add(sums[i % 4], values[i / 2 * 4 + 2 * half + i % 2]);
    }
    return gpu::LaneSum<4>((sums[0] + sums[1]) + (sums[2] + sums[3])) * (1.0F / kChannels);
  }
};

// Declines what PairRows cannot hold. Otherwise returns plan.operator()<T, kChannels>().
template <typename MakePlan>
Result<Plan> PlanForRows(DType dtype, DType product, int64_t channels, MakePlan plan) {
  if (product != DType::kBF16) return Decline("it multiplies in bf16");
  const auto for_width = [&]<int kChannels>() -> Result<Plan> {
    return dtype == DType::kF32 ? plan.template operator()<float, kChannels>()
                                : plan.template operator()<gpu::BFloat16, kChannels>();
  };
  if (channels == 64) return for_width.template operator()<64>();
  if (channels == 128) return for_width.template operator()<128>();
  if (channels == 256) return for_width.template operator()<256>();
  return Decline("it takes 64, 128 or 256 channels");
}

}  // namespace kernelserve::sm90
