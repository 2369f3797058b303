// Sixteen rows of a pair representation in a warp's registers, from the load to the store.
//
// They lie as an accumulator does (see wgmma.cuh), so a sublayer's last product can add to them in
// place, and the next sublayer can start from them without a trip to memory. The channels are
// permuted, so that each thread moves 16 bytes at a time with no pass through shared memory.
// Weights must be permuted to match, by ColumnOf.
#pragma once

#include <cstdint>

#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/tensor_ref.h"

namespace kernelserve::sm90 {

// The accumulator's column that holds a channel, where 16 bytes hold `vector` channels.
KS_HOST_DEVICE constexpr int ColumnOf(int channel, int vector) {
  const int within = channel % (4 * vector);
  return channel - within + within % vector / 2 * 8 + within / vector * 2 + within % 2;
}

// A LayerNorm's parameters in shared memory, in the order of the columns.
template <int kChannels>
struct NormTable {
  float4 by_pair[kChannels / 2];  // Two weights, then their biases.

  // For all threads of a block, before a barrier. One warp does it, so several tables can load at
  // once.
  __device__ void Fill(TensorRef weight, TensorRef bias, int vector, int warp = 0) {
    const int first = (static_cast<int>(threadIdx.x) - 32 * warp) * gpu::kPack;
    if (first < 0 || first >= kChannels) return;
    const gpu::PackBits weight_bits = gpu::FetchWholePack(weight.data, weight.dtype, first);
    gpu::PackBits bias_bits = {};
    if (bias.data != nullptr) bias_bits = gpu::FetchWholePack(bias.data, bias.dtype, first);
    const gpu::Pack w = gpu::DecodePack(weight_bits, weight.dtype);
    const gpu::Pack b = gpu::DecodePack(bias_bits, bias.dtype);
#pragma unroll
    for (int i = 0; i < gpu::kPack; i += 2) {
      by_pair[ColumnOf(first + i, vector) / 2] = {w.values[i], w.values[i + 1], b.values[i],
                                                  b.values[i + 1]};
    }
  }
};

// A thread holds a quarter of two rows: half 0 is row lane/4, and half 1 is eight rows on. T is
// float or BFloat16.
template <typename T, int kChannels>
struct PairRows {
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kVectors = kChannels / 4 / kVector;  // A thread's, in one row.
  static constexpr int kSteps = kChannels / 16;

  float values[kChannels / 2];

  // Rows on their way from memory. A kernel with registers to spare fetches them a tile ahead.
  struct Bits {
    uint4 loaded[2][kVectors];
  };

  __device__ void Load(const T* const (&rows)[2]) { Decode(Fetch(rows)); }

  __device__ static Bits Fetch(const T* const (&rows)[2]) {
    Bits bits;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        bits.loaded[half][v] =
            __ldcg(reinterpret_cast<const uint4*>(rows[half]) + 4 * v + QuadLane());
      }
    }
    return bits;
  }

  __device__ void Decode(const Bits& fetched) {
#pragma unroll
    for (int i = 0; i < kChannels / 4; ++i) {
      const uint4& bits = fetched.loaded[i % 2][i / kVector];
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

  // LayerNorm before its weight and bias is x * scale + shift.
  struct Standardizer {
    float scale[2];
    float shift[2];
  };

  __device__ Standardizer Measure(float eps) const {
    Standardizer by;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float mean = Mean(half, [](float sum, float x) { return sum + x; });
      const float variance =
          Mean(half, [&](float sum, float x) { return fmaf(x - mean, x - mean, sum); });
      by.scale[half] = rsqrtf(variance + eps);
      by.shift[half] = -mean * by.scale[half];
    }
    return by;
  }

  // The LayerNorm of values[2 * i] and the next.
  __device__ float2 Normal(int i, const Standardizer& by, const NormTable<kChannels>& table) const {
    const float4 norm = table.by_pair[i / 2 * 4 + QuadLane()];
    return {fmaf(fmaf(values[2 * i], by.scale[i % 2], by.shift[i % 2]), norm.x, norm.z),
            fmaf(fmaf(values[2 * i + 1], by.scale[i % 2], by.shift[i % 2]), norm.y, norm.w)};
  }

  // The rows' LayerNorm, as A fragments of bf16.
  __device__ void Normalize(uint32_t (&fragments)[kSteps][4], const Standardizer& by,
                            const NormTable<kChannels>& table) const {
#pragma unroll
    for (int i = 0; i < kChannels / 4; ++i) {
      const float2 normal = Normal(i, by, table);
      fragments[i / 4][i % 4] = gpu::Pack2<gpu::BFloat16>(normal.x, normal.y);
    }
  }

 private:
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
Result<Plan> PlanForRows(DType dtype, int64_t channels, MakePlan plan) {
  if (dtype == DType::kF16) return Decline("it needs f32 or bf16 input");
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
