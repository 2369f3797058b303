// What one block of the matrix-unit backward kernel owns, and what it visits.
//
// It owns kOwn tokens of one head: queries, or keys. It meets the other side in sweeps, each over
// one sequence under one query head, kOther tokens at a step. Queries have one sweep. Keys have one
// for each head of their group, in each sequence that reads them.
#pragma once

#include "kernels/lib/attention/mask_blocks.cuh"
#include "kernels/lib/attention/tile_loop/tasks.h"

namespace kernelserve::attention_backward {

// So that the sum of a position and a distance fits in an int.
inline constexpr int kMaxTokens = 1 << 29;

// A query's RowStatistics, in a form that moves as one chunk. A probability is
// exp(score - max) * 2^log2_inverse_sum.
struct alignas(16) Softmax {
  float max;
  float log2_inverse_sum;
  float delta;
};

struct MmaArgs {
  attention::VariantParams p;
  attention::MaskBlocks mask_blocks;
  attention::Results results;
  Softmax* softmax;  // Laid out like lse. The queries' launch writes it for the keys'.
};

// It lies in shared memory, as the accumulators leave no registers for it. One thread calls Locate
// and NextSweep, so that all agree on what the index inputs hold.
template <bool kOwnsKeys, int kOwn, int kOther>
class MmaTask {
 public:
  using Params = attention::Params;
  using Strides = attention::Strides;

  struct Step {
    int first;  // The other side's token.
    attention::Coverage coverage;
  };

  struct Sweep {
    // The offsets of the other side's token 0: in q or k, in d_out or v, and in the statistics.
    int64_t qk;
    int64_t ov;
    int64_t statistics;
    int64_t mask_row;  // Of query 0.
    int64_t mask_plane;
    int queries;
    int keys;
    // A query sees a key if key - query is from `lowest` to `highest`.
    int lowest;
    int highest;
    // The other side's tokens that some own token may see.
    int begin;
    int end;
    int own_last;  // The last own token that the sequence uses.
  };

  KS_HOST_DEVICE static int64_t Heads(const Params& p) {
    return kOwnsKeys ? p.kv_heads : p.q_heads;
  }
  KS_HOST_DEVICE static int64_t Tiles(const Params& p) {
    return attention::QueryTiling{kOwn}.Count(OwnSide(p));
  }

  // Under a causal mask the first keys and the last queries take longest, so they go first, in
  // every head.
  __device__ __forceinline__ void Locate(const Params& p) {
    const auto heads = static_cast<unsigned>(Heads(p));
    const unsigned task = kOwnsKeys ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const Params side = OwnSide(p);
    const auto tile = attention::QueryTiling{kOwn}.Locate(side, task / heads);
    const attention::Range tokens =
        side.packed_q() ? PackedRange(side.cu_seqlens_q, tile.sequence, side.q_tokens)
                        : attention::Range{0, side.q_tokens};
    sequence_ = tile.sequence;
    head_ = task % heads;
    start_ = tokens.begin;
    first_ = static_cast<int>(tile.first_row);
    count_ = static_cast<int>(attention::Clamp(tokens.size() - tile.first_row, 0, kOwn));
    reader_ = Shared(p) ? 0 : sequence_;
    member_ = 0;
  }

  // After the last sweep it leaves an empty one.
  __device__ __forceinline__ void NextSweep(const MmaArgs& args) {
    using attention::Clamp;
    const Params& p = args.p.base;
    sweep_.begin = sweep_.end = 0;
    for (; reader_ < (Shared(p) ? p.batch : sequence_ + 1); ++reader_, member_ = 0) {
      if (member_ == (kOwnsKeys ? p.group : 1) || p.q_heads == 0) continue;
      if (Shared(p) && p.kv_index[reader_] != sequence_) continue;
      const attention::Visibility seen(args.p, reader_);
      const attention::Sequence& s = seen.sequence;
      const int64_t last = Clamp(kOwnsKeys ? s.keys : s.queries, first_, first_ + count_) - 1;
      const attention::Range others =
          kOwnsKeys ? seen.QueriesFor(args.p, first_, last) : seen.KeysFor(args.p, first_, last);
      if (last < first_ || others.size() == 0) continue;
      const int64_t head = kOwnsKeys ? head_ * p.group + member_ : head_;
      const auto start = [&](const Strides& of_queries, const Strides& of_keys) {
        return kOwnsKeys ? s.QueryOffset(of_queries, 0, head)
                         : of_keys.At(s.kv_index, s.k_start, head / p.group);
      };
      const auto narrow = [](int64_t n) {
        return static_cast<int>(Clamp(n, -kMaxTokens, kMaxTokens));
      };
      sweep_ = {.qk = start(p.q_strides, p.k_strides),
                .ov = start(p.out_strides, p.v_strides),
                .statistics = s.QueryOffset(p.lse_strides, 0, head),
                .mask_row = p.mask.Row(reader_, head, 0),
                .mask_plane = args.mask_blocks.Plane(reader_, head),
                .queries = narrow(s.queries),
                .keys = narrow(s.keys),
                .lowest = narrow(s.diagonal - p.window_left),
                .highest = narrow(s.diagonal + p.window_right),
                .begin = narrow(others.begin),
                .end = narrow(others.end),
                .own_last = narrow(last)};
      ++member_;
      return;
    }
  }

  __device__ __forceinline__ int first() const { return first_; }
  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ const Sweep& sweep() const { return sweep_; }

  // Of own token i.
  __device__ __forceinline__ int64_t Offset(const Strides& strides, int i) const {
    return strides.At(sequence_, start_ + (first_ + i), head_);
  }

  // The first step from `first` on that the mask does not hide, or else one past the sweep's end.
  // It is kShown only if the window and both sequences hold all of its pairs too.
  __device__ __forceinline__ Step FindStep(const MmaArgs& args, int first) const {
    int coverage = attention::kShown;
#pragma unroll 1
    for (; args.p.base.mask.present && first < sweep_.end; first += kOther) {
      const auto at = [&](int own) {
        return args.mask_blocks.At(sweep_.mask_plane, kOwnsKeys ? first : own,
                                   kOwnsKeys ? own : first);
      };
      coverage = at(first_);
      if constexpr (kOwn > kMaskBlock) coverage |= at(sweep_.own_last);
      if (coverage != attention::kMasked) break;
    }
    const int query = kOwnsKeys ? first : first_;
    const int key = kOwnsKeys ? first_ : first;
    const int last_query = query + (kOwnsKeys ? kOther : count_) - 1;
    const int last_key = key + (kOwnsKeys ? count_ : kOther) - 1;
    const bool inside = last_query < sweep_.queries && last_key < sweep_.keys &&
                        key - last_query >= sweep_.lowest && last_key - query <= sweep_.highest;
    return {first, inside ? static_cast<attention::Coverage>(coverage) : attention::kMixed};
  }

  // What the mask and the window add to the scores of one query with a run of keys.
  __device__ __forceinline__ gpu::Pack Bias(const attention::Mask& mask, int query, int key) const {
    const int stored = query < sweep_.queries ? gpu::PackCount(sweep_.keys - key) : 0;
    const int begin = query + sweep_.lowest - key;
    const int end = min(query + sweep_.highest + 1 - key, stored);
    gpu::Pack bias = {};
    if (mask.present && max(begin, 0) < end) {
      bias = LoadBias(mask, sweep_.mask_row + query * mask.query_stride, key, stored);
    }
#pragma unroll
    for (int i = 0; i < gpu::kPack; ++i) {
      if (i < begin || i >= end) bias.values[i] = attention::kHidden;
    }
    return bias;
  }

 private:
  static constexpr int kMaskBlock = attention::MaskBlocks::kSize;
  static_assert(kMaskBlock % kOther == 0 && (kMaskBlock % kOwn == 0 || kOwn == 2 * kMaskBlock));

  KS_HOST_DEVICE static Params OwnSide(const Params& p) {
    return kOwnsKeys ? attention::tile_loop::StoredKeys(p) : p;
  }
  // Whether any query sequence may read the own tokens.
  __device__ __forceinline__ static bool Shared(const Params& p) {
    return kOwnsKeys && p.kv_index.present;
  }

  int64_t sequence_;
  int64_t head_;
  int64_t start_;  // The sequence's place on the token axis; 0 unless packed.
  int first_;      // The first own token's place in the sequence.
  int count_;
  int64_t reader_;  // The query sequence of the sweep.
  int64_t member_;  // How many heads of the group have swept it.
  Sweep sweep_;
};

}  // namespace kernelserve::attention_backward
