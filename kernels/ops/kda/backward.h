// kda's backward pass, for host and device code.
//
// With G the gradient of the state, a token does this on the way forward and on the way back:
//
//   S' = exp(g)·S             G += q·doᵀ, where do = scale·d_out        dq = S·do
//   r  = v - S'ᵀk             du = Gᵀk,  dv = beta·du,  d_beta = r·du   dk = beta·(G·r - S'·du)
//   S  = S' + beta·k·rᵀ       G' = G - k·dvᵀ,  G = exp(g)·G'            dg = Σ G'·S' over a row
//
// The first two are scans in which the state's columns are independent. Each keeps its matrix at
// every chunk's edge, and r, or du and do, for every token. Given those, the rows are independent,
// and so are the chunks, which gives the third. As in the forward pass, nothing divides by a decay.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>

#include "kernels/lib/attention/check.h"
#include "kernels/ops/kda/op.h"

// A GPU keeps an array in registers only if the loops over it are unrolled. A CPU's innermost loops
// must become vectors instead.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define KS_KDA_UNROLL _Pragma("unroll")
#define KS_KDA_SIMD KS_KDA_UNROLL
#elif defined(__CUDACC__)  // nvcc's host pass runs none of this, and knows neither pragma.
#define KS_KDA_UNROLL
#define KS_KDA_SIMD
#else
#define KS_KDA_UNROLL
#define KS_KDA_SIMD _Pragma("omp simd")
#endif

namespace kernelserve::kda::gradients {

// Of one column of the state, for each token of a chunk. Those past the end are not written.
struct alignas(16) ColumnTerms {
  // NOLINTBEGIN(modernize-avoid-c-arrays): also device code.
  float r[kChunk];
  float du[kChunk];
  float d_out[kChunk];
  // NOLINTEND(modernize-avoid-c-arrays)
};

// One pass, over some of the heads.
struct Pass : Params {
  DType d_final_dtype = DType::kF32;
  const void* d_out = nullptr;
  const void* d_final_state = nullptr;  // Null for zeros.
  void* dq = nullptr;
  void* dk = nullptr;
  void* dv = nullptr;
  void* dg = nullptr;
  void* d_beta = nullptr;
  void* d_initial_state = nullptr;  // Null unless asked for.

  int64_t first_head = 0;
  int64_t heads = 0;
  int64_t slots = 0;  // One for each chunk under each of these heads.
  // These are [slots,Dv], and the matrices have D more.
  ColumnTerms* terms = nullptr;
  float* states = nullptr;    // S before the chunk.
  float* d_states = nullptr;  // G after it.
};

// Runs as many heads at once as the workspace has room for.
class Passes {
 public:
  static Result<Passes> Make(const Problem& problem, const PlanOptions& options);

  const attention::Params& sizes() const { return binder_.params().base; }
  int64_t count() const { return CeilDiv(sizes().q_heads, heads_); }
  int64_t workspace_bytes() const { return heads_ * head_bytes_; }

  // Without any heads, for checking and padding.
  Pass Bind(const LaunchArgs& args) const;
  Status ForEach(const LaunchArgs& args, const std::function<Status(const Pass&)>& run) const;

 private:
  explicit Passes(const Problem& problem) : binder_(problem) {}

  Binder binder_;
  DType d_final_dtype_ = DType::kF32;
  int64_t heads_ = 1;
  int64_t head_bytes_ = 0;
};

// Zeroes the gradients of the tokens after the last offset.
KS_HOST_DEVICE inline void PadGradients(const Pass& p, attention::Share share) {
  const attention::Params& base = p.base;
  FillPadding(base, {.dq = p.dq, .dk = p.dk, .dv = p.dv}, share);
  const attention::Range padding = PaddingOf(base.cu_seqlens_q, base.batch, base.q_tokens);
  if (padding.size() == 0) return;
  const auto size = [](DType dtype) { return dtype == DType::kF32 ? 4 : 2; };
  ZeroTokens(p.dg, padding, size(p.g_dtype) * base.q_strides.token, share);
  ZeroTokens(p.d_beta, padding, size(p.beta_dtype) * base.q_heads, share);
}

// On a GPU: checks the offsets, and then does that.
Status LaunchPadGradients(const Pass& p, Stream* stream);

KS_HOST_DEVICE inline int TokensFrom(const attention::Sequence& s, int64_t first) {
  return static_cast<int>(attention::Clamp(s.queries - first, 0, kChunk));
}

// Carries Lanes::kColumns columns of S forward through a sequence, or of G backward. The lanes
// share out the rows: each takes up to Lanes::kRows from its first_row() on. Lanes also has Load
// and Store of an element, LoadRows, Sum over the lanes, and Bound, which may round a count of
// rows up to kRows. NOLINTBEGIN(modernize-avoid-c-arrays)
template <typename Lanes>
class Scan {
 public:
  // `head` counts within the pass. `first_column` may be past the last.
  KS_HOST_DEVICE Scan(const Pass& p, const Lanes& lanes, int64_t sequence, int64_t head,
                      int first_column)
      : p_(p),
        lanes_(lanes),
        s_(ResolveSequence(p.base, sequence)),
        head_(p.first_head + head),
        first_slot_(FirstChunk(p.base, s_) * p.heads + head),
        first_column_(first_column),
        columns_(p.base.value_dim - first_column),
        rows_(static_cast<int>(attention::Clamp(p.base.head_dim - lanes.first_row(), 0, kRows))) {}

  KS_HOST_DEVICE void Run(bool backward) {
    const void* start = backward ? p_.d_final_state : p_.initial_state;
    const DType dtype = backward ? p_.d_final_dtype : p_.initial_dtype;
    ForEachElement([&](float& element, int c, int j) {
      element = start != nullptr && Holds(c, j) ? Lanes::Load(start, dtype, StateAt(c, j)) : 0;
    });
    const int64_t chunks = CeilDiv(s_.queries, kChunk);
    for (int64_t step = 0; step < chunks; ++step) {
      const int64_t chunk = backward ? chunks - 1 - step : step;
      const int64_t column = (first_slot_ + chunk * p_.heads) * p_.base.value_dim + first_column_;
      float* kept = backward ? p_.d_states : p_.states;
      ForEachElement([&](float& element, int c, int j) {
        if (Holds(c, j)) kept[(column + j) * p_.base.head_dim + lanes_.first_row() + c] = element;
      });
      const int tokens = TokensFrom(s_, chunk * kChunk);
      for (int i = 0; i < tokens; ++i) {
        const int t = backward ? tokens - 1 - i : i;
        Advance(backward, chunk * kChunk + t, p_.terms + column, t);
      }
    }
    if (!backward || p_.d_initial_state == nullptr) return;
    ForEachElement([&](float& element, int c, int j) {
      if (Holds(c, j)) Lanes::Store(p_.d_initial_state, p_.initial_dtype, StateAt(c, j), element);
    });
  }

 private:
  static constexpr int kRows = Lanes::kRows;
  static constexpr int kColumns = Lanes::kColumns;

  KS_HOST_DEVICE bool Holds(int c, int j) const { return c < rows_ && j < columns_; }
  KS_HOST_DEVICE int64_t StateAt(int c, int j) const {
    return p_.StateOffset(s_.index, head_, lanes_.first_row() + c) + first_column_ + j;
  }

  template <typename Visit>
  KS_HOST_DEVICE void ForEachElement(const Visit& visit) {
    KS_KDA_UNROLL
    for (int c = 0; c < Lanes::Bound(rows_); ++c) {
      KS_KDA_SIMD
      for (int j = 0; j < kColumns; ++j) visit(matrix_[c][j], c, j);
    }
  }

  KS_HOST_DEVICE void Advance(bool backward, int64_t token, ColumnTerms* terms, int t) {
    const attention::Params& base = p_.base;
    const int64_t at = s_.QueryOffset(base.q_strides, token, head_) + lanes_.first_row();
    const int64_t value_at = s_.QueryOffset(base.out_strides, token, head_) + first_column_;
    const float beta = Lanes::Load(p_.beta, p_.beta_dtype, p_.BetaOffset(s_, token, head_));
    float k[kRows];
    float decay[kRows];
    Lanes::LoadRows(base.k, base.dtype, at, rows_, k);
    Lanes::LoadRows(p_.g, p_.g_dtype, at, rows_, decay);
    KS_KDA_UNROLL
    for (int c = 0; c < Lanes::Bound(rows_); ++c) decay[c] = expf(decay[c]);
    float given[kColumns];  // v, or do.
    KS_KDA_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const void* tensor = backward ? p_.d_out : base.v;
      given[j] = j < columns_ ? Lanes::Load(tensor, base.dtype, value_at + j) : 0;
      if (backward) given[j] *= base.scale;
    }

    if (backward) {
      float q[kRows];
      Lanes::LoadRows(base.q, base.dtype, at, rows_, q);
      ForEachElement([&](float& element, int c, int j) { element += q[c] * given[j]; });
    } else {
      ForEachElement([&](float& element, int c, int /*j*/) { element *= decay[c]; });
    }
    // A row past the last would turn an infinity into a NaN.
    float sums[kColumns] = {};
    ForEachElement(
        [&](float& element, int c, int j) { sums[j] += c < rows_ ? element * k[c] : 0; });
    float update[kColumns];
    KS_KDA_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const float sum = lanes_.Sum(sums[j]);
      update[j] = beta * (backward ? -sum : given[j] - sum);
      if (j >= columns_ || lanes_.first_row() > 0) continue;
      if (backward) {
        terms[j].du[t] = sum;
        terms[j].d_out[t] = given[j];
        Lanes::Store(p_.dv, base.dtype, value_at + j, beta * sum);
      } else {
        terms[j].r[t] = given[j] - sum;
      }
    }
    ForEachElement([&](float& element, int c, int j) {
      element = (element + k[c] * update[j]) * (backward ? decay[c] : 1);
    });
  }

  const Pass& p_;
  Lanes lanes_;
  attention::Sequence s_;
  int64_t head_;
  int64_t first_slot_;
  int first_column_;
  int columns_;  // From the first to the state's last.
  int rows_;
  float matrix_[kRows][kColumns];
};

// The gradients that sum over the columns, for one chunk under one head.
template <typename Elements>
class ChunkSums {
 public:
  KS_HOST_DEVICE ChunkSums(const Pass& p, int64_t slot)
      : p_(p), head_(p.first_head + slot % p.heads), first_column_(slot * p.base.value_dim) {
    const attention::QueryTiling::Tile chunk = Chunks().Locate(p.base, slot / p.heads);
    s_ = ResolveSequence(p.base, chunk.sequence);
    first_ = chunk.first_row;
    tokens_ = TokensFrom(s_, first_);
  }

  KS_HOST_DEVICE int tokens() const { return tokens_; }
  // Of token `t` in q, k and g.
  KS_HOST_DEVICE int64_t Offset(int t) const {
    return s_.QueryOffset(p_.base.q_strides, first_ + t, head_);
  }
  KS_HOST_DEVICE float Beta(int t) const {
    return Elements::Load(p_.beta, p_.beta_dtype, p_.BetaOffset(s_, first_ + t, head_));
  }

  // d_beta of token `t`.
  KS_HOST_DEVICE void OfToken(int t) const {
    if (t >= tokens_) return;
    const ColumnTerms* terms = p_.terms + first_column_;
    float sum = 0;
    for (int j = 0; j < p_.base.value_dim; ++j) sum += terms[j].r[t] * terms[j].du[t];
    Elements::Store(p_.d_beta, p_.beta_dtype, p_.BetaOffset(s_, first_ + t, head_), sum);
  }

  // dq, dk and dg of up to Rows::kRows rows from `first` on. Each of their elements goes through
  // the chunk and back again. Rows also has LoadRows and StoreRows.
  template <typename Rows>
  KS_HOST_DEVICE void OfRows(int first) const {
    using PerToken = float[kChunk][Rows::kRows];
    const attention::Params& base = p_.base;
    const auto rows = static_cast<int>(attention::Clamp(base.head_dim - first, 0, Rows::kRows));
    PerToken q = {};
    PerToken beta_k = {};
    PerToken decay = {};
    ForEachToken([&](int t) {
      Rows::LoadRows(base.q, base.dtype, Offset(t) + first, rows, q[t]);
      Rows::LoadRows(base.k, base.dtype, Offset(t) + first, rows, beta_k[t]);
      Rows::LoadRows(p_.g, p_.g_dtype, Offset(t) + first, rows, decay[t]);
      const float beta = Beta(t);
      for (float& value : beta_k[t]) value *= beta;
      for (float& value : decay[t]) value = expf(value);
    });
    PerToken dq = {};
    PerToken dk = {};
    PerToken dg = {};
    PerToken decayed = {};
    for (int j = 0; j < base.value_dim && tokens_ > 0; ++j) {
      const ColumnTerms& terms = p_.terms[first_column_ + j];
      const int64_t kept = (first_column_ + j) * base.head_dim + first;
      float state[Rows::kRows];
      float gradient[Rows::kRows];
      KS_KDA_SIMD
      for (int c = 0; c < Rows::kRows; ++c) {
        state[c] = c < rows ? p_.states[kept + c] : 0;
        gradient[c] = c < rows ? p_.d_states[kept + c] : 0;
      }
      ForEachToken([&](int t) {
        KS_KDA_SIMD
        for (int c = 0; c < Rows::kRows; ++c) {
          decayed[t][c] = state[c] * decay[t][c];
          state[c] = decayed[t][c] + beta_k[t][c] * terms.r[t];
          dq[t][c] += state[c] * terms.d_out[t];
        }
      });
      KS_KDA_UNROLL
      for (int t = kChunk - 1; t >= 0; --t) {
        if (t >= tokens_) continue;
        KS_KDA_SIMD
        for (int c = 0; c < Rows::kRows; ++c) {
          gradient[c] += q[t][c] * terms.d_out[t];
          dk[t][c] += gradient[c] * terms.r[t] - decayed[t][c] * terms.du[t];
          gradient[c] -= beta_k[t][c] * terms.du[t];
          dg[t][c] += gradient[c] * decayed[t][c];
          gradient[c] *= decay[t][c];
        }
      }
    }
    ForEachToken([&](int t) {
      const float beta = Beta(t);
      for (float& value : dk[t]) value *= beta;
      Rows::StoreRows(p_.dq, base.dtype, Offset(t) + first, rows, dq[t]);
      Rows::StoreRows(p_.dk, base.dtype, Offset(t) + first, rows, dk[t]);
      Rows::StoreRows(p_.dg, p_.g_dtype, Offset(t) + first, rows, dg[t]);
    });
  }

 private:
  template <typename Visit>
  KS_HOST_DEVICE void ForEachToken(const Visit& visit) const {
    KS_KDA_UNROLL
    for (int t = 0; t < kChunk; ++t) {
      if (t < tokens_) visit(t);
    }
  }

  const Pass& p_;
  int64_t head_;
  int64_t first_column_;  // Counted over all slots.
  attention::Sequence s_;
  int64_t first_ = 0;
  int tokens_ = 0;
};
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace kernelserve::kda::gradients

#undef KS_KDA_UNROLL
#undef KS_KDA_SIMD
