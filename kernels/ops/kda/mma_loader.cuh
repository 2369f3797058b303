// What a warp that keeps 16 channels of a block's columns of the state loads, in either pass.
#pragma once

#include <numbers>

#include "kernels/ops/kda/mma_block.cuh"

namespace kernelserve::kda {

// Calls visit(value, its place in a state tensor). `state` is [column][channel], and `channel` is
// this lane's first.
template <typename Visit>
__device__ __forceinline__ void ForEachStateElement(const Params& p, const BlockContext& context,
                                                    int channel, Block (&state)[kGroups],
                                                    const Visit& visit) {
  const int64_t start = p.StateOffset(context.sequence.index, context.head, channel);
#pragma unroll
  for (int i = 0; i < kGroups * Isa::kRows; ++i) {
    const int column = context.first_column + i / 2 * mma::kBlock + Isa::Row(i % 2);
    if (column >= p.base.value_dim || channel >= p.base.head_dim) continue;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      visit(state[i / 2].values[i % 2][c], start + (c * p.base.value_dim + column));
    }
  }
}

// Fetches q, k and g a chunk ahead, and applies the decays.
template <bool kBackward>
class ChunkLoader {
 public:
  // `channel` is this lane's first.
  __device__ ChunkLoader(const Params& p, const BlockContext& context, const int& channel)
      : p_(p),
        at_(context.sequence.QueryOffset(p.base.q_strides, TokenOfRow(0), context.head) + channel),
        unfetched_(channel < p.base.head_dim ? context.sequence.queries - TokenOfRow(0) : 0) {
    if constexpr (kBackward) {
      tokens_ = unfetched_;
      Advance(CeilDiv(static_cast<int>(context.sequence.queries), kChunk) - 1);
    }
  }

  // Starts to load the next chunk.
  __device__ __forceinline__ void Fetch() {
    const auto halves = [](const void* data, int64_t at) {
      return *reinterpret_cast<const uint2*>(static_cast<const uint16_t*>(data) + at);
    };
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      Bits& bits = bits_[r] = {};
      if (r >= unfetched_ || (kBackward && unfetched_ > tokens_)) continue;
      const int64_t at = at_ + r * p_.base.q_strides.token;
      bits.q = halves(p_.base.q, at);
      bits.k = halves(p_.base.k, at);
      if (p_.g_dtype == DType::kF32) {
        bits.g = *reinterpret_cast<const uint4*>(static_cast<const float*>(p_.g) + at);
      } else {
        const uint2 g = halves(p_.g, at);
        bits.g.x = g.x;
        bits.g.y = g.y;
      }
    }
    Advance(kBackward ? -1 : 1);
  }

  // Gives the fetched chunk's q[t]·d(-1,t), k[t]·d(-1,t) and k[t]·d(t,15) as [token][channel], and
  // its whole decay. It fetches the next. Logarithms are only ever added, so -inf is harmless.
  __device__ __forceinline__ void Decay(Block& q, Block& k, Block& late_k, Quad& decay) {
    if (p_.base.dtype == DType::kF16) {
      DecodeOperands<gpu::Half>(q, k);
    } else {
      DecodeOperands<gpu::BFloat16>(q, k);
    }
    const Block logs = DecodeLogs();
    Fetch();
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float total = logs.values[0][c] + logs.values[1][c];
      float before = 0;  // Of the tokens in other lanes.
      float after = 0;
#pragma unroll
      for (int distance = 4; distance < Isa::kLanes; distance *= 2) {
        const float other = gpu::ShuffleXor<Isa::kLanes>(total, distance);
        const bool earlier = (Lane() & distance) != 0;
        before = earlier ? before + other : before;
        after = earlier ? after : after + other;
        total += other;
      }
      decay.values[c] = Power(total);
      late_k.values[0][c] = k.values[0][c] * Power(after + logs.values[1][c]);
      late_k.values[1][c] = k.values[1][c] * Power(after);
#pragma unroll
      for (int r = 0; r < Isa::kRows; ++r) {
        const float decayed = Power(before += logs.values[r][c]);
        q.values[r][c] *= decayed;
        k.values[r][c] *= decayed;
      }
    }
  }

 private:
  // This lane's four channels of one token, as they lay in memory. Zeros change nothing.
  struct Bits {
    uint2 q, k;
    uint4 g;
  };

  __device__ __forceinline__ void Advance(int chunks) {
    at_ += chunks * kChunk * p_.base.q_strides.token;
    unfetched_ -= chunks * kChunk;
  }

  template <typename T>
  __device__ __forceinline__ static void Widen(uint32_t low, uint32_t high, float (&to)[4]) {
    const float2 first = gpu::Unpack2<T>(low);
    const float2 second = gpu::Unpack2<T>(high);
    to[0] = first.x;
    to[1] = first.y;
    to[2] = second.x;
    to[3] = second.y;
  }

  template <typename T>
  __device__ __forceinline__ void DecodeOperands(Block& q, Block& k) const {
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      Widen<T>(bits_[r].q.x, bits_[r].q.y, q.values[r]);
      Widen<T>(bits_[r].k.x, bits_[r].k.y, k.values[r]);
    }
  }

  // A strong decay's gradient is as small as that decay, and as inexact. So the way back keeps base
  // e, and spares the logarithms the rounding of a change of base.
  static constexpr float kBaseChange = kBackward ? 1 : std::numbers::log2e_v<float>;
  __device__ __forceinline__ static float Power(float x) {
    return kBackward ? expf(x) : Isa::Exp2(x);
  }

  // The decays' logarithms, for Power.
  __device__ __forceinline__ Block DecodeLogs() const {
    Block g;
    const auto widen = [&]<typename T>() {
#pragma unroll
      for (int r = 0; r < Isa::kRows; ++r) Widen<T>(bits_[r].g.x, bits_[r].g.y, g.values[r]);
    };
    if (p_.g_dtype == DType::kF32) {
#pragma unroll
      for (int r = 0; r < Isa::kRows; ++r) memcpy(g.values[r], &bits_[r].g, sizeof(uint4));
    } else if (p_.g_dtype == DType::kF16) {
      widen.template operator()<gpu::Half>();
    } else {
      widen.template operator()<gpu::BFloat16>();
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) g.values[i / 4][i % 4] *= kBaseChange;
    return g;
  }

  const Params& p_;
  int64_t at_;      // Of this lane's part of the chunk to fetch.
  int unfetched_;   // Tokens from there to the sequence's end.
  int tokens_ = 0;  // What unfetched_ is at the first chunk, where a walk backward ends.
  Bits bits_[Isa::kRows];
};

}  // namespace kernelserve::kda
