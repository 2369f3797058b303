// A warp that keeps 16 channels of a block's columns of the state, in f32 registers.
#pragma once

#include <numbers>

#include "kernels/ops/kda/mma_block.cuh"

namespace kernelserve::kda {

class StateWarp {
 public:
  __device__ StateWarp(const Params& p, const BlockContext& context, int state_warp)
      : p_(p),
        context_(context),
        shared_(BlockContext::OfStateWarp(state_warp)),
        channel_(state_warp * mma::kBlock + ChannelOfColumn(0)),
        at_(context.sequence.QueryOffset(p.base.q_strides, TokenOfRow(0), context.head) + channel_),
        unfetched_(channel_ < p.base.head_dim ? context.sequence.queries - TokenOfRow(0) : 0) {}

  __device__ void Run() {
    Fetch();
    if (p_.initial_state != nullptr) {
      ForEachElement([&](float& value, int64_t at) {
        value = gpu::LoadFloat(p_.initial_state, p_.initial_dtype, at);
      });
    }
    ApplyDecay(0);
    const int chunks = CeilDiv(static_cast<int>(context_.sequence.queries), kChunk);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      ReadState();
      const Quad decay = decay_;
      BlockContext::Sync();
      ApplyDecay((chunk + 1) % 2);
      BlockContext::Sync();
      UpdateState(chunk % 2, decay);
    }
    ForEachElement([&](float& value, int64_t at) { p_.final_state[at] = value; });
  }

 private:
  // This lane's four channels of one token, as they lay in memory. Zeros change nothing.
  struct Bits {
    uint2 q, k;
    uint4 g;
  };

  // Calls visit(value, its place in a state tensor).
  template <typename Visit>
  __device__ __forceinline__ void ForEachElement(const Visit& visit) {
    const int64_t start = p_.StateOffset(context_.sequence.index, context_.head, channel_);
#pragma unroll
    for (int i = 0; i < kGroups * Isa::kRows; ++i) {
      const int column = context_.first_column + i / 2 * mma::kBlock + Isa::Row(i % 2);
      if (column >= p_.base.value_dim || channel_ >= p_.base.head_dim) continue;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        visit(state_[i / 2].values[i % 2][c], start + (c * p_.base.value_dim + column));
      }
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
      if (r >= unfetched_) continue;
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
    at_ += kChunk * p_.base.q_strides.token;
    unfetched_ -= kChunk;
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

  // The decays' logarithms to base 2.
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
      widen.operator()<gpu::Half>();
    } else {
      widen.operator()<gpu::BFloat16>();
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) g.values[i / 4][i % 4] *= std::numbers::log2e_v<float>;
    return g;
  }

  // Makes the fetched chunk's operands. Logarithms are only ever added, so -inf is harmless.
  __device__ __forceinline__ void ApplyDecay(int half) {
    Block q, k, late_k;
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
      decay_.values[c] = Isa::Exp2(total);
      late_k.values[0][c] = k.values[0][c] * Isa::Exp2(after + logs.values[1][c]);
      late_k.values[1][c] = k.values[1][c] * Isa::Exp2(after);
#pragma unroll
      for (int r = 0; r < Isa::kRows; ++r) {
        const float decayed = Isa::Exp2(before += logs.values[r][c]);
        q.values[r][c] *= decayed;
        k.values[r][c] *= decayed;
      }
    }
    queries_ = SplitOf<kOutputParts>(q);
    keys_ = SplitOf<kStateParts>(k);
    StoreLateKeys(SplitOf<kStateParts>(late_k), half);
  }

  __device__ __forceinline__ void StoreLateKeys(const Split<kStateParts>& keys, int half) {
#pragma unroll
    for (int i = 0; i < 4 * kStateParts; ++i) {
      uint4* const chunk = shared_.late_keys[i / 4].At(Isa::Row(i / 2 % 2), 2 * half + i % 2);
      reinterpret_cast<uint32_t*>(chunk)[Lane() % 4] = keys.parts[i / 4].pairs[i / 2 % 2][i % 2];
    }
  }

  __device__ __forceinline__ void ReadState() {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Split<kStateParts> state = SplitOf<kStateParts>(state_[group]);
      shared_.by_key[group].Put(SplitMma(state, keys_));
      shared_.by_query[group].Put(SplitMma(state, queries_));
    }
  }

  __device__ __forceinline__ void UpdateState(int half, const Quad& decay) {
    Split<kStateParts> keys;
#pragma unroll
    for (int i = 0; i < kStateParts; ++i) {
      keys.parts[i] = Isa::Load<mma::Side::kB, true>(shared_.late_keys[i], half * mma::kBlock, 0);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // Summed apart from the state, which the units' truncation would drain in the long run.
      const Block added = SplitMma(BlockContext::OfSolvers().split_updates[group].Get(), keys);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& value = state_[group].values[i / 4][i % 4];
        value = fmaf(value, decay.values[i % 4], added.values[i / 4][i % 4]);
      }
    }
  }

  const Params& p_;
  const BlockContext& context_;
  StateWarpShared& shared_;
  int channel_;    // This lane's first.
  int64_t at_;     // Of this lane's part of the chunk to fetch.
  int unfetched_;  // Tokens from there to the sequence's end.
  Bits bits_[Isa::kRows];
  Split<kOutputParts> queries_;  // [token][channel], times d(-1,t).
  Split<kStateParts> keys_;
  Quad decay_;                 // Over the whole chunk.
  Block state_[kGroups] = {};  // [column][channel].
};

}  // namespace kernelserve::kda
