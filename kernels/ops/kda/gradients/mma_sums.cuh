// dq, dk and dg of 32 channels of one chunk, by one warp. The tensor cores sum over the state's
// columns. What is left is a triangle for each channel, in the terms of mma_scan.cuh:
//
//   Sₜ·do[t]  = d(-1,t)·S·do[t] + Σ k[s]·d(s,t)·(do[t]·u[s])     over s <= t, which is dq[t]
//   S'ₜ·dv[t] = d(-1,t)·S·dv[t] + Σ k[s]·d(s,t)·(dv[t]·u[s])     over s < t
//
// Each term is a path from what wrote the state, S or a token, to what reads it, a token or G.
// dk[s] takes the paths that start or end at k[s], and dg[t] those that pass through t's decay. The
// usual running sum of q·dq - k·dk is shorter, but under strong decay it cancels to noise.
#pragma once

#include "kernels/lib/gpu/pack.cuh"
#include "kernels/ops/kda/backward.h"
#include "kernels/ops/kda/mma_block.cuh"

namespace kernelserve::kda::gradients {

class SumsWarp {
 public:
  static constexpr int kChannels = Isa::kLanes;

  // The padding spreads a block's rows over the banks.
  using Slab = float[kChunk][kChannels + 4];

  struct alignas(Quad) Shared {
    Slab slabs[3];  // S·do, S·dv and G·u. Then q, k and g, and last their gradients.
    float pairs[2][kChunk][kChunk];  // do[t]·u[s] and dv[t]·u[s], as [s][t].
    float through[kChannels];        // S·G.
  };

  __device__ SumsWarp(const Pass& p, int64_t slot, int first_channel, Shared& shared)
      : p_(p), chunk_(p, slot), slot_(slot), first_channel_(first_channel), shared_(shared) {}

  __device__ void Run() {
    if (chunk_.tokens() == 0) return;
    SumOverColumns();
    if (first_channel_ == 0) chunk_.OfToken(Lane());
    Isa::SyncWave();
    float sums[3][kChunk];
    TakeChannel(sums);
    ForEachPack([&](int n, float* slab, int64_t at, int count) {
      const void* input = n == 0 ? p_.base.q : (n == 1 ? p_.base.k : p_.g);
      const gpu::Pack pack = gpu::LoadPack(input, DTypeOf(n), at, count);
      memcpy(slab, pack.values, sizeof(pack));
    });
    Isa::SyncWave();
    float inputs[3][kChunk];
    TakeChannel(inputs);
    SumPaths(inputs, sums);
    Isa::SyncWave();
    ForEachPack([&](int n, float* slab, int64_t at, int count) {
      gpu::Pack pack;
      memcpy(pack.values, slab, sizeof(pack));
      gpu::StorePack(n == 0 ? p_.dq : (n == 1 ? p_.dk : p_.dg), DTypeOf(n), at, count, pack);
    });
  }

 private:
  static constexpr int kBlocks = kChannels / mma::kBlock;

  __device__ DType DTypeOf(int n) const { return n == 2 ? p_.g_dtype : p_.base.dtype; }

  // An operand whose depth is the state's columns from `first` on. They are `stride` apart from
  // `rows`, which points at this lane's two rows in the slot's column 0.
  __device__ __forceinline__ Block LoadColumns(const float* rows, int stride, int first,
                                               bool present = true) const {
    Block block = {};
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int column = first + Lane() % 4 * 4 + c;
      if (!present || column >= p_.base.value_dim) continue;
      const float2 pair = *reinterpret_cast<const float2*>(rows + column * stride);
      block.values[0][c] = pair.x;
      block.values[1][c] = pair.y;
    }
    return block;
  }

  __device__ __forceinline__ static void Add(Block& sum, const Split<kStateParts>& left,
                                             const Split<kStateParts>& right) {
    DecayAndAdd(sum, {{1, 1, 1, 1}}, SplitMma(left, right));
  }

  // Both sides of a product lie in the order of tokens.
  __device__ __forceinline__ static void Put(const Block& block, float* to, int stride) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      to[TokenOfRow(i / 4) * stride + TokenOfColumn(i % 4)] = block.values[i / 4][i % 4];
    }
  }

  __device__ __forceinline__ void SumOverColumns() {
    const int dim = p_.base.head_dim;
    const ColumnTerms& terms = p_.terms[slot_ * p_.base.value_dim];
    const int64_t kept = slot_ * p_.base.value_dim * dim + first_channel_ + TokenOfRow(0);
    float beta[Isa::kRows] = {};
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      if (TokenOfRow(r) < chunk_.tokens()) beta[r] = chunk_.Beta(TokenOfRow(r));
    }
    Block slabs[3][kBlocks] = {};
    Block pairs[2] = {};
    float through[kBlocks][Isa::kRows] = {};
#pragma unroll 1
    for (int first = 0; first < p_.base.value_dim; first += mma::kBlock) {
      const auto operand = [&](const float* tokens, bool times_beta) {
        Block block = LoadColumns(tokens + TokenOfRow(0), sizeof(terms) / sizeof(float), first);
#pragma unroll
        for (int i = 0; i < 8; ++i) block.values[i / 4][i % 4] *= times_beta ? beta[i / 4] : 1;
        return SplitOf<kStateParts>(block);
      };
      const Split<kStateParts> d_out = operand(terms.d_out, false);
      const Split<kStateParts> dv = operand(terms.du, true);
      const Split<kStateParts> u = operand(terms.r, true);
      Add(pairs[0], u, d_out);
      Add(pairs[1], u, dv);
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        const bool present = first_channel_ + b * mma::kBlock + TokenOfRow(0) < dim;
        const Block state = LoadColumns(p_.states + kept + b * mma::kBlock, dim, first, present);
        const Block gradient =
            LoadColumns(p_.d_states + kept + b * mma::kBlock, dim, first, present);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          through[b][i / 4] += state.values[i / 4][i % 4] * gradient.values[i / 4][i % 4];
        }
        const Split<kStateParts> split = SplitOf<kStateParts>(state);
        Add(slabs[0][b], d_out, split);
        Add(slabs[1][b], dv, split);
        Add(slabs[2][b], u, SplitOf<kStateParts>(gradient));
      }
    }
#pragma unroll
    for (int n = 0; n < 2; ++n) Put(pairs[n], shared_.pairs[n][0], kChunk);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
#pragma unroll
      for (int n = 0; n < 3; ++n) {
        Put(slabs[n][b], shared_.slabs[n][0] + b * mma::kBlock, std::extent_v<Slab, 1>);
      }
#pragma unroll
      for (int r = 0; r < Isa::kRows; ++r) {
        const float sum = gpu::LaneSum<4>(through[b][r]);
        if (Lane() % 4 == 0) shared_.through[b * mma::kBlock + TokenOfRow(r)] = sum;
      }
    }
  }

  // Reads this lane's channel of the slabs, which are then free.
  __device__ __forceinline__ void TakeChannel(float (&values)[3][kChunk]) const {
#pragma unroll
    for (int i = 0; i < 3 * kChunk; ++i) {
      values[i / kChunk][i % kChunk] = shared_.slabs[i / kChunk][i % kChunk][Lane()];
    }
    Isa::SyncWave();
  }

  // Calls visit(slab's number, place in it, place in its tensor, count) for this lane's packs.
  template <typename Visit>
  __device__ __forceinline__ void ForEachPack(const Visit& visit) const {
    constexpr int kRowPacks = kChannels / gpu::kPack;
    const int channel = Lane() % kRowPacks * gpu::kPack;
    const int count = gpu::PackCount(p_.base.head_dim - first_channel_ - channel);
#pragma unroll 1
    for (int row = Lane() / kRowPacks; row < 3 * kChunk; row += Isa::kLanes / kRowPacks) {
      const int t = row % kChunk;
      visit(row / kChunk, &shared_.slabs[row / kChunk][t][channel],
            chunk_.Offset(t) + first_channel_ + channel, t < chunk_.tokens() ? count : 0);
    }
  }

  // Adds the paths from each writer in turn. So at token s, the sums hold those that pass its
  // decay.
  __device__ __forceinline__ void SumPaths(float (&inputs)[3][kChunk], float (&sums)[3][kChunk]) {
    auto& [q, k, decays] = inputs;
    auto& [dq, read_by_k, read_by_end] = sums;
    float decay = 1;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      decay *= decays[t] = expf(decays[t]);
      dq[t] *= decay;
      read_by_k[t] *= decay;
    }
    float to_end = decay * shared_.through[Lane()];
#pragma unroll
    for (int s = 0; s < kChunk; ++s) {
      float dg = to_end;
      float dk = 0;
      decay = 1;
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        if (t < s) continue;
        dg += q[t] * dq[t] - k[t] * read_by_k[t];
        if (t > s) decay *= decays[t];
        const float to_q = decay * shared_.pairs[0][s][t];
        dq[t] += k[s] * to_q;
        dk += q[t] * to_q;
        if (t == s) continue;
        const float to_k = decay * shared_.pairs[1][s][t];
        read_by_k[t] += k[s] * to_k;
        dk -= k[t] * to_k;
      }
      const float late = decay * read_by_end[s];
      to_end += k[s] * late;
      shared_.slabs[0][s][Lane()] = dq[s];
      shared_.slabs[1][s][Lane()] = dk + late - read_by_k[s];
      shared_.slabs[2][s][Lane()] = dg;
    }
  }

  const Pass& p_;
  const ChunkSums<gpu::DeviceElements> chunk_;
  int64_t slot_;
  int first_channel_;
  Shared& shared_;
};

}  // namespace kernelserve::kda::gradients
