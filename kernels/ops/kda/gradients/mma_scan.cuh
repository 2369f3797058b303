// backward.h's two scans on the tensor cores, a chunk at a step. In the terms of chunks.cuh, with
// u = beta·r, dv = beta·du, and G the gradient of the state after the chunk:
//
//   r[t]  = v[t] - Sᵀ(k[t]·d(-1,t)) - Σ A[t][s]·u[s]                        over s < t
//   du[t] = Gᵀ(k[t]·d(t,15)) + Σ B[s][t]·do[s] - Σ A[s][t]·dv[s]            over s >= t, and s > t
//   earlier G = d(-1,15)·G + Σ d(-1,s)·(q[s]·do[s]ᵀ - k[s]·dv[s]ᵀ)
//
// A block takes 32 columns of S, or of G. All its warps synchronise twice in a chunk:
//
//   matrix warps   read 16 channels with k  |  decay the next q and k     |  update the matrix
//   solver         take v, or Σ B·do        |  substitute, a lane a column |  keep the terms
#pragma once

#include "kernels/ops/kda/backward.h"
#include "kernels/ops/kda/mma_loader.cuh"

namespace kernelserve::kda::gradients {

// A value for each token of a chunk. The padding spreads neighbouring lines over the banks.
struct TokenLine {
  __device__ __forceinline__ float& operator[](int t) { return quads[t / 4].values[t % 4]; }

  Quad quads[kChunk / Quad::kSize + 1];
};

// The second of each pair is for the way back: do, and q.
struct ScanShared {
  ChunkProducts products;
  float beta[kChunk];
  TokenLine updates[2][kBlockColumns];  // u, or -dv.

  struct OfWarp {
    TokenLine reading[kBlockColumns];
    // The decayed k that multiplies the updates, by channel. Even and odd steps have their own.
    TokenLine factors[2][2][mma::kBlock];
  };

  __device__ static ScanShared& Get() { return *gpu::DynamicShared<ScanShared>(); }
  __device__ static OfWarp& Of(int warp) { return reinterpret_cast<OfWarp*>(&Get() + 1)[warp]; }
  static int Bytes(int warps) {
    return static_cast<int>(sizeof(ScanShared) + warps * sizeof(OfWarp));
  }
};

// The chunks of one sequence under one head, in the order of a scan.
template <bool kBackward>
struct Walk : BlockContext {
  __device__ explicit Walk(const Pass& p) : BlockContext(p, blockIdx.x / 2, p.heads) {
    first_slot = FirstChunk(p.base, sequence) * p.heads + head;
    head += p.first_head;
    steps = CeilDiv(static_cast<int>(sequence.queries), kChunk);
  }

  __device__ int Chunk(int step) const { return kBackward ? steps - 1 - step : step; }
  // The block's first, counted over all slots.
  __device__ int64_t KeptColumn(const Pass& p, int step) const {
    return (first_slot + Chunk(step) * p.heads) * p.base.value_dim + first_column;
  }

  int64_t first_slot;
  int steps;
};

// An operand whose rows are two lines.
__device__ __forceinline__ Split<kStateParts> SplitLines(const TokenLine& top,
                                                         const TokenLine& bottom) {
  Block block;
  const Quad quads[] = {top.quads[Lane() % 4], bottom.quads[Lane() % 4]};
#pragma unroll
  for (int i = 0; i < 8; ++i) block.values[i / 4][i % 4] = quads[i / 4].values[i % 4];
  return SplitOf<kStateParts>(block);
}

template <bool kBackward>
class MatrixWarp {
 public:
  __device__ MatrixWarp(const Pass& p, int warp)
      : p_(p),
        walk_(p),
        shared_(ScanShared::Of(warp)),
        channel_(warp * mma::kBlock + ChannelOfColumn(0)),
        loader_(p, walk_, channel_) {}

  __device__ void Run() {
    loader_.Fetch();
    if (const void* start = kBackward ? p_.d_final_state : p_.initial_state; start != nullptr) {
      ForEachStateElement(p_, walk_, channel_, matrix_, [&](float& value, int64_t at) {
        value = gpu::LoadFloat(start, kBackward ? p_.d_final_dtype : p_.initial_dtype, at);
      });
    }
    Prepare(0);
    int64_t kept = walk_.KeptColumn(p_, 0) * p_.base.head_dim;
#pragma unroll 1
    for (int step = 0; step < walk_.steps; ++step) {
      Read();
      BlockContext::Sync();
      Keep(kept);
      kept += (kBackward ? -p_.heads : p_.heads) * p_.base.value_dim * p_.base.head_dim;
      const Quad decay = decay_;
      Prepare(step + 1);
      BlockContext::Sync();
      Update(step, decay);
    }
    if (!kBackward || p_.d_initial_state == nullptr) return;
    ForEachStateElement(p_, walk_, channel_, matrix_, [&](float& value, int64_t at) {
      gpu::StoreFloat(p_.d_initial_state, p_.initial_dtype, at, value);
    });
  }

 private:
  // Calls visit(column in the block, this lane's values of it) for `blocks` of [column][any].
  template <typename Visit>
  __device__ __forceinline__ static void ForEachColumn(const Block (&blocks)[kGroups],
                                                       const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kGroups * Isa::kRows; ++i) {
      visit(i / 2 * mma::kBlock + Isa::Row(i % 2), blocks[i / 2].values[i % 2]);
    }
  }

  __device__ __forceinline__ void Prepare(int step) {
    Block q, k, late_k;
    loader_.Decay(q, k, late_k, decay_);
    keys_ = SplitOf<kStateParts>(kBackward ? late_k : k);
    Transpose(kBackward ? k : late_k, shared_.factors[step % 2][0]);
    if constexpr (kBackward) Transpose(q, shared_.factors[step % 2][1]);
  }

  __device__ __forceinline__ void Read() {
    Block readings[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      readings[group] = SplitMma(SplitOf<kStateParts>(matrix_[group]), keys_);
    }
    ForEachColumn(readings, [&](int column, const float (&v)[4]) {
      shared_.reading[column].quads[Lane() % 4] = {{v[0], v[2], v[1], v[3]}};  // See TokenOfColumn.
    });
  }

  __device__ __forceinline__ void Keep(int64_t at) const {
    const int dim = p_.base.head_dim;
    float* kept = (kBackward ? p_.d_states : p_.states) + at;
    ForEachColumn(matrix_, [&](int column, const float (&v)[4]) {
      if (walk_.first_column + column >= p_.base.value_dim || channel_ >= dim) return;
      *reinterpret_cast<Quad*>(kept + (column * dim + channel_)) = {{v[0], v[1], v[2], v[3]}};
    });
  }

  // As an operand's rows, these lines give a product whose columns lie as the matrix's do.
  __device__ __forceinline__ static void Transpose(const Block& block, TokenLine* lines) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      lines[Isa::Column(i / 2)][TokenOfRow(i % 2)] = block.values[i % 2][i / 2];
    }
  }

  __device__ __forceinline__ void Update(int step, const Quad& decay) {
    const auto operand = [](const TokenLine* lines) {
      return SplitLines(lines[Isa::Row(0)], lines[Isa::Row(1)]);
    };
#pragma unroll 1
    for (int n = 0; n < (kBackward ? 2 : 1); ++n) {
      const Split<kStateParts> factors = operand(shared_.factors[step % 2][n]);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const TokenLine* updates = ScanShared::Get().updates[n] + group * mma::kBlock;
        DecayAndAdd(matrix_[group], n == 0 ? decay : Quad{{1, 1, 1, 1}},
                    SplitMma(operand(updates), factors));
      }
    }
  }

  const Pass& p_;
  const Walk<kBackward> walk_;
  ScanShared::OfWarp& shared_;
  int channel_;  // This lane's first.
  ChunkLoader<kBackward> loader_;
  Split<kStateParts> keys_;  // The decayed k that reads the matrix.
  Quad decay_;
  Block matrix_[kGroups] = {};  // [column][channel].
};

// Substitution gives r and du even where beta is 0, and lets no NaN reach a token that the
// recurrence spares. A product with the inverse, as in the forward pass, would do neither.
template <bool kBackward>
class SolverWarp {
 public:
  __device__ SolverWarp(const Pass& p, const ChunkProducts* all)
      : p_(p), walk_(p), products_(all + FirstMatrices(p.base, walk_.sequence, walk_.head)) {}

  __device__ void Run(int matrix_warps) {
    ScanShared& shared = ScanShared::Get();
    if (walk_.steps > 0) Fetch(0);
#pragma unroll 1
    for (int step = 0; step < walk_.steps; ++step) {
      TokenLine given = Take(shared);
      if (step + 1 < walk_.steps) Fetch(step + 1);
      TokenLine sums = kBackward ? TokenLine{} : given;
      if constexpr (kBackward) {
        ForEachPair([&](int t, int s) { sums[s] += shared.products.read[t][s] * given[t]; });
      }
      BlockContext::Sync();
      if constexpr (kBackward) Copy(given, shared.updates[1][Lane()].quads);
#pragma unroll 2
      for (int warp = 0; warp < matrix_warps; ++warp) {
        TokenLine reading = ScanShared::Of(warp).reading[Lane()];
#pragma unroll
        for (int t = 0; t < kChunk; ++t) sums[t] += kBackward ? reading[t] : -reading[t];
      }
      TokenLine updates = Substitute(shared, sums);
      Copy(updates, shared.updates[0][Lane()].quads);
      BlockContext::Sync();
      if (HasColumn()) Keep(step, sums, updates);
    }
  }

 private:
  static constexpr int kProductQuads = sizeof(ChunkProducts) / sizeof(Quad) / Isa::kLanes;
  static_assert(kBlockColumns == Isa::kLanes);

  __device__ bool HasColumn() const { return walk_.first_column + Lane() < p_.base.value_dim; }
  __device__ int64_t First(int step) const { return int64_t{walk_.Chunk(step)} * kChunk; }

  // Calls visit(t, element) for this lane's column of v, d_out or dv.
  template <typename Element, typename Visit>
  __device__ __forceinline__ void ForEachToken(int step, Element* tensor,
                                               const Visit& visit) const {
    const attention::Strides& strides = p_.base.out_strides;
    const int tokens = HasColumn() ? TokensFrom(walk_.sequence, First(step)) : 0;
    tensor += walk_.sequence.QueryOffset(strides, First(step), walk_.head) + walk_.first_column;
#pragma unroll
    for (int t = 0; t < kChunk; ++t, tensor += strides.token) {
      if (t < tokens) visit(t, tensor[Lane()]);
    }
  }

  // Calls visit(t, s) for s <= t. The rows come in the order of the scan.
  template <typename Visit>
  __device__ __forceinline__ static void ForEachPair(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int t = kBackward ? kChunk - 1 - i : i;
#pragma unroll
      for (int s = 0; s < kChunk; ++s) {
        if (s <= t) visit(t, s);
      }
    }
  }

  __device__ __forceinline__ static void Copy(const TokenLine& line, void* to) {
#pragma unroll
    for (int i = 0; i < kChunk / Quad::kSize; ++i) static_cast<Quad*>(to)[i] = line.quads[i];
  }

  __device__ __forceinline__ void Fetch(int step) {
    const auto* quads =
        reinterpret_cast<const Quad*>(products_ + walk_.Chunk(step) * p_.base.q_heads);
#pragma unroll
    for (int i = 0; i < kProductQuads; ++i) quads_[i] = quads[i * Isa::kLanes + Lane()];
    beta_ = 0;
    if (Lane() < TokensFrom(walk_.sequence, First(step))) {
      beta_ = gpu::LoadFloat(p_.beta, p_.beta_dtype,
                             p_.BetaOffset(walk_.sequence, First(step) + Lane(), walk_.head));
    }
#pragma unroll
    for (uint32_t& bits : bits_) bits = 0;
    ForEachToken(step, static_cast<const uint16_t*>(kBackward ? p_.d_out : p_.base.v),
                 [&](int t, const uint16_t& element) { bits_[t] = element; });
  }

  // Shares the fetched chunk among the lanes, and gives its v or do.
  __device__ __forceinline__ TokenLine Take(ScanShared& shared) const {
#pragma unroll
    for (int i = 0; i < kProductQuads; ++i) {
      reinterpret_cast<Quad*>(&shared.products)[i * Isa::kLanes + Lane()] = quads_[i];
    }
    if (Lane() < kChunk) shared.beta[Lane()] = beta_;
    Isa::SyncWave();
    TokenLine given = {};
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      given[t] = WidenLow(bits_[t], p_.base.dtype) * (kBackward ? p_.base.scale : 1);
    }
    return given;
  }

  // Turns `sums` into r or du, and gives u or -dv.
  __device__ __forceinline__ static TokenLine Substitute(const ScanShared& shared,
                                                         TokenLine& sums) {
    TokenLine updates = {};
    ForEachPair([&](int t, int s) {
      if (s == (kBackward ? 0 : t)) updates[t] = (kBackward ? -sums[t] : sums[t]) * shared.beta[t];
      if (s == t) return;
      if constexpr (kBackward) {
        sums[s] += shared.products.keys[t][s] * updates[t];
      } else {
        sums[t] -= shared.products.keys[t][s] * updates[s];
      }
    });
    return updates;
  }

  __device__ __forceinline__ void Keep(int step, const TokenLine& sums, TokenLine& updates) const {
    ColumnTerms& terms = p_.terms[walk_.KeptColumn(p_, step) + Lane()];
    Copy(sums, kBackward ? terms.du : terms.r);
    if constexpr (kBackward) {
      Copy(ScanShared::Get().updates[1][Lane()], terms.d_out);
      ForEachToken(step, static_cast<uint16_t*>(p_.dv), [&](int t, uint16_t& dv) {
        dv = static_cast<uint16_t>(NarrowPair(-updates[t], 0, p_.base.dtype));
      });
    }
  }

  const Pass& p_;
  const Walk<kBackward> walk_;
  const ChunkProducts* products_;  // Of the first chunk.
  // The next chunk, on its way.
  Quad quads_[kProductQuads];
  uint32_t bits_[kChunk];
  float beta_;
};

}  // namespace kernelserve::kda::gradients
