// The gradients of biased attention on the matrix units, without storing a score.
//
// A block owns 64 tokens of one head, 16 for each wave, and visits the other side in tiles of 64.
// Every result has a pass of its own in which one block sums it, so nothing needs an atomic:
//
//   pass         owns                     visits     gives
//   kStatistics  queries                  keys       each query's softmax, and out
//   kQueries     queries                  keys       dq
//   kKeys        keys                     queries    dk and dv
//   kBias        queries, and 64 keys     the rows   d_bias
#pragma once

#include <cfloat>
#include <numbers>

#include "kernels/lib/backward/primitives.h"
#include "kernels/lib/mma/vectors.cuh"

namespace kernelserve::backward::flash {

enum class Pass : uint8_t { kStatistics, kQueries, kKeys, kBias };

inline constexpr int kHeadSize = 32;  // At most.
inline constexpr int kTile = 64;
inline constexpr int kBlocks = kTile / mma::kBlock;  // Of a tile's tokens. There are as many waves.
inline constexpr int kDepth = kHeadSize / mma::kBlock;
// Low enough to hide a key beside any other, and finite so that hidden keys are equal.
inline constexpr float kHidden = -FLT_MAX;

// What is known of a token beside its vectors.
struct alignas(16) Token {
  // A query's probability is exp(score - max) * inverse_sum, and delta is their sum with dp.
  float max;
  float inverse_sum;
  float delta;
  float score;  // A key's score with every query: kHidden, or -inf past the last. 0 if it is seen.
};

// The mask is dense and f32.
struct Call : Attention {
  Token* statistics;  // Scratch memory for each query.
};

// Tiles of one side: q and d_out, or k and v.
struct Side {
  using Tile = mma::Tile<kTile, kHeadSize>;
  Tile qk;
  Tile ov;
  Token tokens[kTile];
};

template <typename Isa, typename T, Pass kPass>
class Block {
 public:
  static constexpr int kThreads = kBlocks * Isa::kLanes;

  struct Shared {
    Side own[kPass == Pass::kBias ? 2 : 1];
    Side other[2];
  };

  static int64_t Count(const Attention& a) {
    const Lines& own = kOwnsKeys ? a.k.lines : a.q.lines;
    const int64_t outer = kPass == Pass::kBias ? CeilDiv(a.bias.width(), kTile) : own.sizes[0];
    return outer * own.sizes[1] * own.sizes[2] * CeilDiv(own.sizes[3], kTile);
  }

  __device__ __forceinline__ Block(const Call& a, Shared& shared)
      : a_(a),
        shared_(shared),
        queries_(static_cast<int>(a.q.lines.sizes[3])),
        keys_(static_cast<int>(a.bias.width())) {
    const auto heads = static_cast<unsigned>(a.q.lines.sizes[2]);
    const auto batch = static_cast<unsigned>(a.q.lines.sizes[1]);
    const unsigned tiles = CeilDiv(kOwnsKeys ? keys_ : queries_, kTile);
    own_first_ = static_cast<int>(blockIdx.x % tiles) * kTile;
    head_ = blockIdx.x / tiles % heads;
    entry_ = blockIdx.x / tiles / heads % batch;
    outer_ = blockIdx.x / tiles / heads / batch;
  }

  __device__ __forceinline__ void Run() {
    const auto steps = static_cast<int>(
        kPass == Pass::kBias ? a_.q.lines.sizes[0] : CeilDiv(kOwnsKeys ? queries_ : keys_, kTile));
    SideCopy own;
    SideCopy other;
    Start(own, shared_.own[0], kOwnsKeys, RowAt(0), own_first_);
    Start(other, shared_.other[0], !kOwnsKeys, RowAt(0), OtherAt(0));
    Isa::Commit();
    Finish(own, shared_.own[0]);
    Finish(other, shared_.other[0]);
    for (int step = 0; step < steps; ++step) {
      const int stage = step % 2;
      if (kPass != Pass::kBias || step == 0) LoadBias(OtherAt(step));
      Isa::template Wait<0>();
      __syncthreads();
      const bool more = step + 1 < steps;
      if (more) {
        if constexpr (kPass == Pass::kBias) {
          Start(own, shared_.own[stage ^ 1], false, RowAt(step + 1), own_first_);
        }
        Start(other, shared_.other[stage ^ 1], !kOwnsKeys, RowAt(step + 1), OtherAt(step + 1));
        Isa::Commit();
      }
      if (kPass == Pass::kBias || step == 0) TakeOwn(shared_.own[kPass == Pass::kBias ? stage : 0]);
      if constexpr (kPass == Pass::kStatistics) {
        AddToSoftmax(shared_.other[stage]);
      } else {
        AddGradients(shared_.other[stage]);
      }
      if (more) {
        if constexpr (kPass == Pass::kBias) Finish(own, shared_.own[stage ^ 1]);
        Finish(other, shared_.other[stage ^ 1]);
      }
    }
    Store();
  }

 private:
  using Accumulator = typename Isa::Accumulator;
  using Fragment = typename Isa::Fragment;
  using Vectors = mma::WaveVectors<Isa, T, 1, kDepth>;
  using TileCopy = mma::TileCopy<Isa, Side::Tile, kThreads>;
  static constexpr bool kOwnsKeys = kPass == Pass::kKeys;
  static constexpr int kValues = 4 * Isa::kRows;  // A lane's, of a 16 x 16 block.

  struct SideCopy {
    TileCopy qk;
    TileCopy ov;
    Token token;
  };

  __device__ __forceinline__ static int WaveFirst() {
    return static_cast<int>(threadIdx.x) / Isa::kLanes * mma::kBlock;
  }
  __device__ __forceinline__ static float Exp(float x) {
    return Isa::Exp2(x * std::numbers::log2e_v<float>);
  }

  __device__ __forceinline__ int64_t RowAt(int step) const {
    return kPass == Pass::kBias ? step : outer_;
  }
  __device__ __forceinline__ int OtherAt(int step) const {
    return (kPass == Pass::kBias ? static_cast<int>(outer_) : step) * kTile;
  }
  __device__ __forceinline__ int OwnToken(int r) const {
    return own_first_ + WaveFirst() + Isa::Row(r);
  }

  template <typename Element>
  __device__ __forceinline__ Element* At(const Tensor& tensor, int64_t row, int token) const {
    return static_cast<Element*>(tensor.tensor.data) + tensor.first + row * tensor.strides[0] +
           entry_ * tensor.strides[1] + head_ * tensor.strides[2] + token * tensor.strides[3];
  }

  __device__ __forceinline__ Token* StatisticsAt(int64_t row, int query) const {
    const auto& sizes = a_.q.lines.sizes;
    return a_.statistics + ((row * sizes[1] + entry_) * sizes[2] + head_) * queries_ + query;
  }

  __device__ __forceinline__ void Start(SideCopy& copy, Side& side, bool keys, int64_t row,
                                        int first) const {
    const int tokens = keys ? keys_ : queries_;
    const auto from = [&](const Tensor& tensor) {
      return [&, start = At<const T>(tensor, row, first)](int i) {
        const bool present = first + TileCopy::Row(i) < tokens && TileCopy::Column() < a_.q.width();
        const int64_t offset = TileCopy::Row(i) * tensor.strides[3] + TileCopy::Column();
        return mma::Source{start + (present ? offset : 0), present};
      };
    };
    copy.qk.Start(side.qk, from(keys ? a_.k : a_.q));
    copy.ov.Start(side.ov, from(keys ? a_.v : a_.d_out));

    copy.token = {FLT_MAX, 0, 0, -INFINITY};
    const int token = first + static_cast<int>(threadIdx.x);
    if (threadIdx.x >= kTile || token >= tokens) return;
    if (keys) {
      const Tensor& mask = a_.mask;
      const int64_t at = mask.first + row * mask.strides[0] + entry_ * mask.strides[1] + token;
      const bool seen = !mask.present() || static_cast<const float*>(mask.tensor.data)[at] != 0;
      copy.token.score = seen ? 0 : kHidden;
    } else if (kPass != Pass::kStatistics) {
      copy.token = *StatisticsAt(row, token);
    }
  }

  __device__ __forceinline__ static void Finish(const SideCopy& copy, Side& side) {
    copy.qk.Finish(side.qk);
    copy.ov.Finish(side.ov);
    if (threadIdx.x < kTile) side.tokens[threadIdx.x] = copy.token;
  }

  // Tokens past the end repeat the last one's bias, which nothing uses.
  __device__ __forceinline__ void LoadBias(int other_first) {
    const float* bias = At<const float>(a_.bias, 0, 0);
#pragma unroll
    for (int n = 0; n < kBlocks * kValues; ++n) {
      const int own = OwnToken(n % kValues / 4);
      const int other = other_first + n / kValues * mma::kBlock + Isa::Column(n % 4);
      const int query = min(kOwnsKeys ? other : own, queries_ - 1);
      const int key = min(kOwnsKeys ? own : other, keys_ - 1);
      bias_[n / kValues].values[n % kValues / 4][n % 4] = bias[int64_t{query} * keys_ + key];
    }
  }

  __device__ __forceinline__ void TakeOwn(const Side& own) {
#pragma unroll
    for (int l = 0; l < kDepth; ++l) {
      own_qk_[l] = Isa::template Load<mma::Side::kA, false>(own.qk, WaveFirst(), l * mma::kBlock);
      own_ov_[l] = Isa::template Load<mma::Side::kA, false>(own.ov, WaveFirst(), l * mma::kBlock);
    }
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      own_[r] = kPass == Pass::kStatistics ? Token{kHidden, 0, 0, 0}
                                           : own.tokens[WaveFirst() + Isa::Row(r)];
    }
  }

  // The products of the wave's vectors with those of one block of the other side.
  __device__ __forceinline__ static Accumulator Products(const Fragment (&own)[kDepth],
                                                         const Side::Tile& other, int block) {
    Accumulator products = {};
    Vectors::AddDots(&products, &own, other, block);
    return products;
  }

  __device__ __forceinline__ float Score(float product, float bias, const Token& key) const {
    return key.score == 0 ? fmaf(product, a_.scale, bias) : key.score;
  }

  // Until Store, a query's inverse_sum and delta hold this lane's sums of the exponentials and of
  // their products with dp.
  __device__ __forceinline__ void AddToSoftmax(const Side& keys) {
    Accumulator(&scores)[kBlocks] = bias_;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const Accumulator products = Products(own_qk_, keys.qk, block);
#pragma unroll
      for (int n = 0; n < kValues; ++n) {
        float& score = scores[block].values[n / 4][n % 4];
        score = Score(products.values[n / 4][n % 4], score,
                      keys.tokens[block * mma::kBlock + Isa::Column(n % 4)]);
      }
    }
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      float max = own_[r].max;
#pragma unroll
      for (int n = 0; n < 4 * kBlocks; ++n) max = fmaxf(max, scores[n / 4].values[r][n % 4]);
      max = Isa::ReduceRow(max, [](float a, float b) { return fmaxf(a, b); });
      const float rescale = Exp(own_[r].max - max);
      own_[r] = {max, own_[r].inverse_sum * rescale, own_[r].delta * rescale, 0};
#pragma unroll
      for (int n = 0; n < 4 * kDepth; ++n) of_ov_[n / 4].values[r][n % 4] *= rescale;
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const Accumulator dp = Products(own_ov_, keys.ov, block);
#pragma unroll
      for (int n = 0; n < kValues; ++n) {
        float& term = scores[block].values[n / 4][n % 4];
        term = Exp(term - own_[n / 4].max);
        own_[n / 4].inverse_sum += term;
        own_[n / 4].delta += term * dp.values[n / 4][n % 4];
      }
      if (a_.out.present()) Vectors::AddVectors(&of_ov_, &scores[block], keys.ov, block);
    }
  }

  __device__ __forceinline__ void AddGradients(const Side& other) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Accumulator p = Products(own_qk_, other.qk, block);
      Accumulator ds = Products(own_ov_, other.ov, block);
#pragma unroll
      for (int n = 0; n < kValues; ++n) {
        const Token& theirs = other.tokens[block * mma::kBlock + Isa::Column(n % 4)];
        const Token& query = kOwnsKeys ? theirs : own_[n / 4];
        const Token& key = kOwnsKeys ? own_[n / 4] : theirs;
        float& probability = p.values[n / 4][n % 4];
        float& gradient = ds.values[n / 4][n % 4];
        const float score = Score(probability, bias_[block].values[n / 4][n % 4], key);
        probability = Exp(score - query.max) * query.inverse_sum;
        gradient = key.score == 0 || a_.additive_mask ? probability * (gradient - query.delta) : 0;
        if constexpr (kPass == Pass::kBias) d_bias_[block].values[n / 4][n % 4] += gradient;
      }
      if constexpr (kPass != Pass::kBias) Vectors::AddVectors(&of_qk_, &ds, other.qk, block);
      if constexpr (kOwnsKeys) Vectors::AddVectors(&of_ov_, &p, other.ov, block);
    }
  }

  __device__ __forceinline__ void StoreVector(const Tensor& to, const Accumulator (&sums)[kDepth],
                                              int r, float factor) const {
    Vectors::Store(At<T>(to, outer_, OwnToken(r)), a_.q.width(), sums, r, factor);
  }

  __device__ __forceinline__ void Store() const {
    const auto add = [](float a, float b) { return a + b; };
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      const bool exists = OwnToken(r) < (kOwnsKeys ? keys_ : queries_);
      if constexpr (kPass == Pass::kStatistics) {
        const float sum = Isa::ReduceRow(own_[r].inverse_sum, add);
        const float delta = Isa::ReduceRow(own_[r].delta, add) / sum;
        if (exists && Isa::Column(0) == 0) {
          *StatisticsAt(outer_, OwnToken(r)) = {own_[r].max, 1 / sum, delta, 0};
        }
        if (exists && a_.out.present()) StoreVector(a_.out, of_ov_, r, 1 / sum);
      } else if constexpr (kPass == Pass::kBias) {
#pragma unroll
        for (int n = 0; n < 4 * kBlocks; ++n) {
          const int key = OtherAt(0) + n / 4 * mma::kBlock + Isa::Column(n % 4);
          if (!exists || key >= keys_) continue;
          At<float>(a_.d_bias, 0, OwnToken(r))[key] += d_bias_[n / 4].values[r][n % 4];
        }
      } else if (exists) {
        StoreVector(kOwnsKeys ? a_.dk : a_.dq, of_qk_, r, a_.scale);
        if constexpr (kOwnsKeys) StoreVector(a_.dv, of_ov_, r, 1);
      }
    }
  }

  const Call& a_;
  Shared& shared_;
  int queries_;
  int keys_;
  int own_first_;
  unsigned head_;
  unsigned entry_;
  unsigned outer_;  // The row, or in kBias the tile of keys.

  Fragment own_qk_[kDepth] = {};
  Fragment own_ov_[kDepth] = {};
  Token own_[Isa::kRows] = {};
  Accumulator bias_[kBlocks] = {};
  // The sums of the other side's vectors, and of ds.
  Accumulator of_qk_[kDepth] = {};
  Accumulator of_ov_[kDepth] = {};
  Accumulator d_bias_[kBlocks] = {};
};

}  // namespace kernelserve::backward::flash
