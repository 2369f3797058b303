// How a pass is cut into tasks, and which tiles each task visits, for host and device code.
//
// A task owns a tile of tokens, queries or keys, and sums their results over the tiles of the other
// side in a fixed order. Nothing is shared between tasks, so no sum needs an atomic. As in
// attention, the heads of a group share a tile: a query counts as one token for each of them.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/lib/attention/visibility.h"
#include "kernels/lib/mxfp8/format.h"

namespace kernelserve::attention::tile_loop {

// With s = q·k and dp = d_out·v, a pair has a probability p(s) and a gradient ds(s, dp). Where an
// activation replaces the softmax, its value takes the place of p.
enum class Pass : uint8_t {
  kStatistics,     // Each query's RowStatistics.
  kOut,            // out = Σ p·v
  kQueryGradient,  // dq = Σ ds·k
  kKeyGradient,    // dk = Σ ds·q
  kValueGradient,  // dv = Σ p·d_out
  kMaskGradient,   // d_mask = Σ ds. It has tasks of its own, in mask_tasks.h.
};

// Without kMaskGradient.
std::vector<Pass> PassesOf(const VariantParams& p);

// Null for kStatistics.
void* ResultOf(Pass pass, const Results& results);

// If every sequence is as long as it may be, and a task gives `channels` of its result at once.
Cost WorstCaseCost(const Variant& variant, int channels, int processors);

// One for each query and head, if some head takes a softmax. They start the workspace.
inline int64_t CountStatistics(const VariantParams& p) {
  return p.softmax_heads > 0 ? p.base.total_queries() * p.base.q_heads : 0;
}

inline constexpr int64_t kAbsent = -1;

KS_HOST_DEVICE constexpr bool OwnsKeys(Pass pass) {
  return pass == Pass::kKeyGradient || pass == Pass::kValueGradient;
}

// Whether the pass sums the other side's v or d_out, rather than its k or q.
KS_HOST_DEVICE constexpr bool SumsValues(Pass pass) {
  return pass == Pass::kOut || pass == Pass::kValueGradient;
}

// Whether it needs dp = d_out·v.
KS_HOST_DEVICE inline bool NeedsDp(const VariantParams& p, Pass pass) {
  return p.backward && !SumsValues(pass);
}

// One query under one head, or one key. It has no initialisers, as it lies in shared memory.
struct Token {
  int64_t qk;         // The offset of its q or k; kAbsent past the end of a tile or a sequence.
  int64_t ov;         // The offset of its d_out or v; likewise.
  int64_t position;   // Inside its sequence.
  int64_t mask;       // Its part of an offset into the mask.
  int64_t statistic;  // For a query under a softmax, its offset in the statistics; else kAbsent.
  RowStatistics softmax;
};

KS_HOST_DEVICE inline Token NoToken() { return {kAbsent, kAbsent, 0, 0, kAbsent, {}}; }

KS_HOST_DEVICE inline Token QueryAt(const VariantParams& p, Pass pass, const Sequence& sequence,
                                    int64_t position, int64_t head) {
  const Params& base = p.base;
  Token token = {sequence.QueryOffset(base.q_strides, position, head),
                 sequence.QueryOffset(base.out_strides, position, head),
                 position,
                 base.mask.Row(sequence.index, head, position),
                 kAbsent,
                 {}};
  if (head >= p.softmax_heads) return token;
  token.statistic = sequence.QueryOffset(base.lse_strides, position, head);
  if (pass != Pass::kStatistics) token.softmax = p.statistics[token.statistic];
  return token;
}

KS_HOST_DEVICE inline Token KeyAt(const Params& base, const Sequence& sequence, int64_t key,
                                  int64_t kv_head) {
  const KeyPlace place = LocateKey(base, sequence, key);
  return {place.Offset(base.k_strides, kv_head),
          place.Offset(base.v_strides, kv_head),
          key,
          key * base.mask.key_stride,
          kAbsent,
          {}};
}

// The tensors that one side's tokens lie in.
struct Side {
  const void* qk;
  const void* ov;
};

KS_HOST_DEVICE inline Side SideOf(const VariantParams& p, bool keys) {
  return keys ? Side{p.base.k, p.base.v} : Side{p.base.q, p.d_out};
}

// The keys as they are stored, in the place of the queries, so that QueryTiling can number them.
KS_HOST_DEVICE inline Params StoredKeys(const Params& base) {
  Params keys;
  keys.batch = base.kv_batch;
  keys.q_tokens = base.kv_tokens;
  keys.cu_seqlens_q = base.cu_seqlens_k;
  return keys;
}

struct Tasks {
  Pass pass;
  int tile_tokens;
  int part_channels;  // A wider result is summed in several parts, each a task of its own.
  int channels = 0;
  int parts = 1;
  int64_t tiles = 0;  // For each KV head.

  Tasks(const VariantParams& p, Pass which, int tokens, int most_channels)
      : pass(which), tile_tokens(tokens), part_channels(most_channels) {
    if (pass != Pass::kStatistics) {
      channels = SumsValues(pass) ? p.base.value_dim : p.base.head_dim;
      parts = CeilDiv(channels, part_channels);
    }
    if (p.base.kv_heads == 0 || parts == 0) return;
    tiles = Tiling(p).Count(OwnsKeys(pass) ? StoredKeys(p.base) : p.base);
  }

  KS_HOST_DEVICE QueryTiling Tiling(const VariantParams& p) const {
    return {tile_tokens, OwnsKeys(pass) ? 1 : p.base.group};
  }

  // A count that would overflow is cut to one that no admitted call reaches.
  int64_t Count(const VariantParams& p) const {
    constexpr int64_t kMost = int64_t{1} << 56;
    return tiles > 0 && p.base.kv_heads > kMost / tiles ? kMost : tiles * p.base.kv_heads * parts;
  }
};

class Task {
 public:
  KS_HOST_DEVICE Task(const VariantParams& p, const Tasks& tasks, int64_t index)
      : p_(p),
        tasks_(tasks),
        first_channel_(static_cast<int>(index % tasks.parts) * tasks.part_channels),
        kv_head_(index / tasks.parts / tasks.tiles) {
    const Params& base = p.base;
    const int64_t tile = index / tasks.parts % tasks.tiles;
    // Under a causal mask, the first keys and the last queries take longest, so they go first.
    const auto place = owns_keys() ? tasks.Tiling(p).Locate(StoredKeys(base), tile)
                                   : tasks.Tiling(p).Locate(base, tasks.tiles - 1 - tile);
    Range tokens = {0, owns_keys() ? base.kv_tokens : base.q_tokens};
    const IndexArray offsets = owns_keys() ? base.cu_seqlens_k : base.cu_seqlens_q;
    if (offsets.present) tokens = PackedRange(offsets, place.sequence, tokens.end);
    sequence_ = place.sequence;
    first_token_ = tokens.begin;
    const int64_t rows = tokens.size() * (owns_keys() ? 1 : base.group);
    own_ = {place.first_row, place.first_row + Clamp(rows - place.first_row, 0, tasks.tile_tokens)};
  }

  KS_HOST_DEVICE bool owns_keys() const { return OwnsKeys(tasks_.pass); }
  KS_HOST_DEVICE int tokens() const { return static_cast<int>(own_.size()); }
  KS_HOST_DEVICE int first_channel() const { return first_channel_; }

  // Calls visit(visibility, rows, keys) for each pair of tiles that may hold a visible pair. A row
  // is one query under one head. One of the two ranges starts at the task's own first token.
  template <typename Visit>
  KS_HOST_DEVICE void ForEachTile(const Visit& visit) const {
    if (tokens() == 0) return;
    const Params& base = p_.base;
    const bool shared = owns_keys() && base.kv_index.present;
    for (int64_t i = shared ? 0 : sequence_; i < (shared ? base.batch : sequence_ + 1); ++i) {
      if (shared && base.kv_index[i] != sequence_) continue;
      const Visibility seen(p_, i);
      const int64_t used = owns_keys() ? seen.sequence.keys : seen.sequence.queries * base.group;
      const Range own = {own_.begin, Clamp(used, own_.begin, own_.end)};
      if (own.size() == 0) continue;
      const Range others = owns_keys() ? RowsFor(seen, own) : KeysFor(seen, own);
      for (int64_t first = others.begin; first < others.end; first += tasks_.tile_tokens) {
        const Range other = {first, Clamp(first + tasks_.tile_tokens, first, others.end)};
        if (owns_keys() && p_.hstu_mask) {
          const Range reach = KeysFor(seen, other);
          if (reach.end <= own.begin || own.end <= reach.begin) continue;
        }
        visit(seen, owns_keys() ? other : own, owns_keys() ? own : other);
      }
    }
  }

  // Token `i` of a tile of rows.
  KS_HOST_DEVICE Token QueryToken(const Visibility& seen, Range rows, int i) const {
    if (i >= rows.size()) return NoToken();
    const int64_t row = rows.begin + i;
    return QueryAt(p_, tasks_.pass, seen.sequence, row / p_.base.group, Head(row));
  }

  KS_HOST_DEVICE Token KeyToken(const Visibility& seen, Range keys, int i) const {
    return i < keys.size() ? KeyAt(p_.base, seen.sequence, keys.begin + i, kv_head_) : NoToken();
  }

  // Where channel 0 of the result of the task's token `i` goes; for kStatistics, its lse.
  KS_HOST_DEVICE int64_t ResultOffset(int i) const {
    const Params& base = p_.base;
    const int64_t token = own_.begin + i;
    const bool values = SumsValues(tasks_.pass);
    if (owns_keys()) {
      const Strides strides = values ? base.v_strides : base.k_strides;
      return strides.At(sequence_, first_token_ + token, kv_head_);
    }
    Strides strides = values ? base.out_strides : base.q_strides;
    if (tasks_.pass == Pass::kStatistics) strides = base.lse_strides;
    return strides.At(sequence_, first_token_ + token / base.group, Head(token));
  }

  // Whether the task has a result to write for its token `i`. A task with none does nothing.
  KS_HOST_DEVICE bool Writes(int i) const {
    if (i >= tokens()) return false;
    if (tasks_.pass != Pass::kStatistics) return true;
    if (Head(own_.begin + i) >= p_.softmax_heads) return false;
    return p_.given_lse == nullptr || LosesSum(p_.given_lse[ResultOffset(i)], p_.base.dtype);
  }

 private:
  KS_HOST_DEVICE int64_t Head(int64_t row) const {
    return kv_head_ * p_.base.group + row % p_.base.group;
  }

  KS_HOST_DEVICE Range KeysFor(const Visibility& seen, Range rows) const {
    const int64_t group = p_.base.group;
    const Range keys = seen.KeysFor(p_, rows.begin / group, (rows.end - 1) / group);
    if (!p_.mxfp8 || keys.size() == 0) return keys;
    // A block of values has one scale, whichever of its keys are seen.
    return {keys.begin / mxfp8::kBlock * mxfp8::kBlock,
            Clamp(RoundUp(keys.end, mxfp8::kBlock), 0, seen.sequence.keys)};
  }

  KS_HOST_DEVICE Range RowsFor(const Visibility& seen, Range keys) const {
    const Range queries = seen.QueriesFor(p_, keys.begin, keys.end - 1);
    return {queries.begin * p_.base.group, queries.end * p_.base.group};
  }

  const VariantParams& p_;
  const Tasks& tasks_;
  int first_channel_;
  int64_t kv_head_;
  int64_t sequence_ = 0;
  int64_t first_token_ = 0;
  Range own_;
};

// The offset in `out` of the query whose lse is element `index`.
KS_HOST_DEVICE inline int64_t OutOffsetOf(const Params& base, int64_t index) {
  const int64_t row = index / base.q_tokens;
  return base.out_strides.At(row / base.q_heads, index % base.q_tokens, row % base.q_heads);
}

}  // namespace kernelserve::attention::tile_loop
