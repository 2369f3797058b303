// A warp that keeps 16 channels of a block's columns of the state, in f32 registers.
#pragma once

#include "kernels/ops/kda/mma_loader.cuh"

namespace kernelserve::kda {

class StateWarp {
 public:
  __device__ StateWarp(const Params& p, const BlockContext& context, int state_warp)
      : p_(p),
        context_(context),
        shared_(BlockContext::OfStateWarp(state_warp)),
        channel_(state_warp * mma::kBlock + ChannelOfColumn(0)),
        loader_(p, context, channel_) {}

  __device__ void Run() {
    loader_.Fetch();
    if (p_.initial_state != nullptr) {
      ForEachStateElement(p_, context_, channel_, state_, [&](float& value, int64_t at) {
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
    ForEachStateElement(p_, context_, channel_, state_,
                        [&](float& value, int64_t at) { p_.final_state[at] = value; });
  }

 private:
  // Makes the fetched chunk's operands.
  __device__ __forceinline__ void ApplyDecay(int half) {
    Block q, k, late_k;
    loader_.Decay(q, k, late_k, decay_);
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
      DecayAndAdd(state_[group], decay,
                  SplitMma(BlockContext::OfSolvers().split_updates[group].Get(), keys));
    }
  }

  const Params& p_;
  const BlockContext& context_;
  StateWarpShared& shared_;
  int channel_;  // This lane's first.
  ChunkLoader<false> loader_;
  Split<kOutputParts> queries_;  // [token][channel], times d(-1,t).
  Split<kStateParts> keys_;
  Quad decay_;                 // Over the whole chunk.
  Block state_[kGroups] = {};  // [column][channel].
};

}  // namespace kernelserve::kda
