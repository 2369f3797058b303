// The two LayerNorms of the matrix-unit TriMul, which bring pairs into the products' layouts.
#pragma once

#include "kernels/lib/simt/tile_loaders.cuh"
#include "kernels/ops/trimul/fallback.h"
#include "kernels/ops/trimul/mma_weights.cuh"

namespace kernelserve::trimul::on_mma {

using Halves = gpu::Vector<gpu::Half>;
using Floats = gpu::Vector<float, 4>;

inline constexpr int kMaxD = 1024;
inline constexpr int kMaxH = 384;
inline constexpr int kNormThreads = 256;
inline constexpr int kNormLanes = 16;  // They share a pair, and take a chunk each in turn.

// Some batches, and their intermediates. A position is a place in [batches,N,pitch], whose lines
// are padded to whole chunks. For the incoming direction, lines are x's columns.
struct Slice {
  Array x;  // These three start at the slice's first batch.
  Array mask;
  void* out;
  DType out_dtype;
  int n, pitch, d, h, positions;
  bool incoming, gate_after, residual;
  float eps;
  int sum_shift;  // t is the sum of the scaled a·b over 2 to this.
  Weights weights;

  FallbackState* fallback;
  uint32_t* mask_bits;  // Of the mask's largest finite magnitude; null where that is 1.
  int* pairs;           // [positions]: the pair in x; -1 for padding.
  float* masks;         // [positions], scaled to at most 1; 0 for padding.
  gpu::Half* z;         // [positions,D]
  gpu::Half* sides;     // [2H,positions]: a and b. Later [positions,H]: the normalised t.
  gpu::Half* t;         // [H,positions]
  gpu::Half* gate;      // [positions,gate width]

  // The mask is at most 2 to this.
  __device__ int MaskExponent() const {
    return mask_bits == nullptr ? 0 : static_cast<int>((*mask_bits + 0x7fffffU) >> 23) - 127;
  }
};

static __global__ void MaskRangeKernel(Array mask, int64_t count, uint32_t* bits) {
  uint32_t largest = 0;
  for (int64_t i = gpu::GlobalThread(); i < count; i += gpu::GridThreads()) {
    const uint32_t own = __float_as_uint(fabsf(gpu::LoadFloat(mask.data, mask.dtype, i)));
    if (own < 0x7f800000U) largest = max(largest, own);
  }
  largest = gpu::LaneReduce<32>(largest, [](uint32_t a, uint32_t b) { return max(a, b); });
  if (threadIdx.x % 32 == 0) atomicMax(bits, largest);
}

// Four values of an f32, f16 or bf16 array, from a multiple of four.
__device__ inline Floats LoadFloats(const Array& array, int64_t index) {
  return gpu::LoadQuad(array.data, array.dtype, index >> 2);
}

__device__ inline void StoreHalves(gpu::Half* to, const Floats& floats) {
  const float (&v)[4] = floats.values;
  *reinterpret_cast<uint2*>(to) =
      uint2{gpu::Pack2<gpu::Half>(v[0], v[1]), gpu::Pack2<gpu::Half>(v[2], v[3])};
}

// x to z, without the norm's weight and bias. A pair of up to kWidth values stays in registers.
template <int kWidth>
static __global__ void __launch_bounds__(kNormThreads) NormalizeInputKernel(const Slice s) {
  const int position = blockIdx.x * (kNormThreads / kNormLanes) + threadIdx.x / kNormLanes;
  const int along = position % s.pitch;
  const int lines = position / s.pitch;
  const int line = lines % s.n;
  const bool real = position < s.positions && along < s.n;
  const int pair = s.incoming ? (lines - line + along) * s.n + line : lines * s.n + along;
  const int first = threadIdx.x % kNormLanes * 4;
  const int end = real ? s.d : 0;  // Idle threads still take part in the sums.
  Floats quads[kWidth / (4 * kNormLanes)] = {};
  // Calls body(quad, its first channel) for this lane's quads below `limit`.
  const auto each = [&](int limit, const auto& body) {
#pragma unroll
    for (int i = 0; i < kWidth; i += 4 * kNormLanes) {
      if (first + i < limit) body(quads[i / (4 * kNormLanes)], first + i);
    }
  };
  const int64_t start = int64_t{pair} * s.d;
  // The dtype is tested outside the loop, so that all the loads are in flight together.
  if (s.x.dtype == DType::kF32) {
    each(end, [&](Floats& quad, int i) { quad = LoadFloats({s.x.data, DType::kF32}, start + i); });
  } else {
    each(end, [&](Floats& quad, int i) { quad = LoadFloats(s.x, start + i); });
  }
  float sum = 0;
  each(end, [&](const Floats& quad, int /*i*/) {
    for (const float value : quad.values) sum += value;
  });
  const float mean = gpu::LaneSum<kNormLanes>(sum) / static_cast<float>(s.d);
  float squares = 0;
  each(end, [&](Floats& quad, int /*i*/) {
    for (float& value : quad.values) {
      value -= mean;
      squares += value * value;
    }
  });
  const float scale = rsqrtf(gpu::LaneSum<kNormLanes>(squares) / static_cast<float>(s.d) + s.eps);
  if (position >= s.positions) return;
  each(s.d, [&](Floats& quad, int i) {
    for (float& value : quad.values) value = real ? value * scale : 0;
    StoreHalves(s.z + int64_t{position} * s.d + i, quad);
  });
  if (first != 0) return;
  float mask = real ? 1 : 0;
  if (real && s.mask.data != nullptr) mask = gpu::LoadFloat(s.mask.data, s.mask.dtype, pair);
  s.masks[position] = KeepNonzero(ldexpf(mask, -s.MaskExponent()), kLeastMask);
  s.pairs[position] = real ? pair : -1;
}

// Narrow pairs need few registers, and many threads to keep the memory busy.
inline auto InputNormFor(int d) {
  if (d <= 128) return NormalizeInputKernel<128>;
  return d <= 512 ? NormalizeInputKernel<512> : NormalizeInputKernel<kMaxD>;
}

// One channel of t at kPositions neighbouring positions. Its odd length spreads the banks.
struct ChannelRun {
  static constexpr int kPositions = 64;

  uint32_t pairs[kPositions / 2];
  float unscale;
};

// t to LayerNorm(t), gated where the gate comes first, and from channel-major to pair-major.
// Channel 8c + e lies in run e * H/8 + c, so that neighbouring lanes read neighbouring runs.
static __global__ void __launch_bounds__(kNormThreads) NormalizeSumsKernel(const Slice s) {
  auto* runs = gpu::DynamicShared<ChannelRun>();
  const int chunks = s.h / mma::kChunk;
  const int first = blockIdx.x * ChannelRun::kPositions;
  const int piece = threadIdx.x % 8;
  const int shift = s.sum_shift + 2 * s.MaskExponent();
#pragma unroll 4
  for (int run = threadIdx.x / 8; run < s.h; run += kNormThreads / 8) {
    const int c = run % chunks * mma::kChunk + run / chunks;
    const int position = min(first + piece * mma::kChunk, s.positions - mma::kChunk);
    const auto words =
        *reinterpret_cast<const gpu::Vector<uint32_t>*>(s.t + int64_t{c} * s.positions + position);
#pragma unroll
    for (int w = 0; w < 4; ++w) runs[run].pairs[4 * piece + w] = words.values[w];
    if (piece != 0) continue;
    runs[run].unscale = ldexpf(1, s.weights.exponents[c] + s.weights.exponents[s.h + c] + shift);
  }
  __syncthreads();

  const int lane = threadIdx.x % kNormLanes;
  const int group = threadIdx.x / kNormLanes;
  const auto width = static_cast<float>(s.h);
  float unit = 0;  // The coarsest channel's.
  for (int run = lane; run < s.h; run += kNormLanes) unit = fmaxf(unit, runs[run].unscale);
  unit = gpu::LaneMax<kNormLanes>(unit);
  // The two groups of a warp read words that are 16 banks apart.
  for (int word = group % 2 * 16 + group / 2, turn = 0; turn < 2; ++turn, word += 8) {
    // Calls body(e, i, value) for channel e of a chunk, at position i of the word.
    const auto each = [&](int chunk, const auto& body) {
#pragma unroll
      for (int e = 0; e < mma::kChunk; ++e) {
        const ChannelRun& run = runs[e * chunks + chunk];
        const float2 t = gpu::Unpack2<gpu::Half>(run.pairs[word]);
        body(e, 0, t.x * run.unscale);
        body(e, 1, t.y * run.unscale);
      }
    };
    float mean[2] = {};
    for (int chunk = lane; chunk < chunks; chunk += kNormLanes) {
      each(chunk, [&](int /*e*/, int i, float t) { mean[i] += t; });
    }
    for (float& value : mean) value = gpu::LaneSum<kNormLanes>(value) / width;
    float scale[2] = {};
    for (int chunk = lane; chunk < chunks; chunk += kNormLanes) {
      each(chunk, [&](int /*e*/, int i, float t) { scale[i] += (t - mean[i]) * (t - mean[i]); });
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float variance = gpu::LaneSum<kNormLanes>(scale[i]) / width;
      scale[i] = rsqrtf(variance + s.eps);
      // No sum rounds to zero on the way here, so a pair of zeros is exact.
      if ((mean[i] != 0 || variance != 0) &&
          IsImprecise(mean[i], variance + s.eps, kLeastDeviation * unit))
        s.fallback->needed = 1;
    }
    const int position = first + 2 * word;
    for (int chunk = lane; position < s.positions && chunk < chunks; chunk += kNormLanes) {
      using Table = gpu::Vector<float, mma::kChunk>;
      const Table weight = reinterpret_cast<const Table*>(s.weights.norm_weight)[chunk];
      const Table bias = reinterpret_cast<const Table*>(s.weights.norm_bias)[chunk];
      const int64_t at = int64_t{position} * chunks + chunk;
      Halves gates[2] = {};
      Halves results[2];
      if (!s.gate_after) {
        gates[0] = reinterpret_cast<const Halves*>(s.gate)[at];
        gates[1] = reinterpret_cast<const Halves*>(s.gate)[at + chunks];
      }
      each(chunk, [&](int e, int i, float t) {
        const float gate = s.gate_after ? 1 : gpu::ToFloat(gates[i].values[e]);
        results[i].values[e] = gpu::FromFloat<gpu::Half>(
            ((t - mean[i]) * scale[i] * weight.values[e] + bias.values[e]) * gate);
      });
      reinterpret_cast<Halves*>(s.sides)[at] = results[0];
      reinterpret_cast<Halves*>(s.sides)[at + chunks] = results[1];
    }
  }
}

}  // namespace kernelserve::trimul::on_mma
