// Finds a sequence's queries and keys, for host and device kernels. Whatever the index inputs
// hold, the results stay inside the tensors; check.h reports the values that had to be clamped.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/lib/attention/params.h"

namespace kernelserve::attention {

KS_HOST_DEVICE constexpr int64_t Clamp(int64_t value, int64_t low, int64_t high) {
  if (value < low) return low;
  return value > high ? high : value;
}

// The score of a key that a query does not see.
inline constexpr float kHidden = -INFINITY;

// What to subtract from scores whose maximum is `max`: hiding every key must not make a NaN.
KS_HOST_DEVICE inline float SoftmaxShift(float max) { return max == kHidden ? 0 : max; }

// [begin, end), with begin <= end.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  KS_HOST_DEVICE int64_t size() const { return end - begin; }
  KS_HOST_DEVICE bool Contains(int64_t i) const { return begin <= i && i < end; }
};

// Queries and keys are numbered from 0 inside their sequence.
struct Sequence {
  int64_t index = 0;
  int64_t q_start = 0;  // Query 0's place on the token axis; 0 unless packed.
  int64_t queries = 0;
  int64_t kv_index = 0;  // The outer index of k and v, or the row of the block table.
  int64_t k_start = 0;
  int64_t keys = 0;
  int64_t diagonal = 0;  // Query i's diagonal is at key i + diagonal.

  // The element offset of one query in q, out or lse.
  KS_HOST_DEVICE int64_t QueryOffset(const Strides& strides, int64_t query, int64_t head) const {
    return strides.At(index, q_start + query, head);
  }
};

// The tokens of sequence `index` in a packed tensor of `tokens`.
KS_HOST_DEVICE inline Range PackedRange(const IndexArray& offsets, int64_t index, int64_t tokens) {
  const int64_t begin = Clamp(offsets[index], 0, tokens);
  return {begin, Clamp(offsets[index + 1], begin, tokens)};
}

// `index` is below p.batch.
KS_HOST_DEVICE inline Sequence ResolveSequence(const Params& p, int64_t index) {
  Sequence s = {.index = index, .queries = p.max_queries, .kv_index = index};
  if (p.packed_q()) {
    const Range tokens = PackedRange(p.cu_seqlens_q, index, p.q_tokens);
    s.q_start = tokens.begin;
    s.queries = Clamp(tokens.size(), 0, p.max_queries);
  }
  if (p.kv_index.present) s.kv_index = p.kv_index[index];
  if (Range{0, p.kv_batch}.Contains(s.kv_index)) {
    s.keys = p.max_keys;
    if (p.packed_k()) {
      const Range tokens = PackedRange(p.cu_seqlens_k, s.kv_index, p.kv_tokens);
      s.k_start = tokens.begin;
      s.keys = Clamp(tokens.size(), 0, s.keys);
    }
    if (p.kv_lens.present) s.keys = Clamp(p.kv_lens[index], 0, s.keys);
  } else {
    s.kv_index = 0;
  }
  s.diagonal = p.bottom_right ? s.keys - s.queries : 0;
  return s;
}

// Moves the diagonal to end before the sequence's targets, and returns how many those are. The last
// query before the targets, and so the targets too, then see every key.
KS_HOST_DEVICE inline int64_t ApplyTargets(const IndexArray& num_targets, Sequence& s) {
  const int64_t targets = num_targets.present ? Clamp(num_targets[s.index], 0, s.queries) : 0;
  s.diagonal += targets;
  return targets;
}

// The keys that some query from `first` to `last` may see, before the mask. May be empty.
KS_HOST_DEVICE inline Range VisibleKeys(const Params& p, const Sequence& s, int64_t first,
                                        int64_t last) {
  const int64_t begin = Clamp(first + s.diagonal - p.window_left, 0, s.keys);
  return {begin, Clamp(last + s.diagonal + p.window_right + 1, begin, s.keys)};
}

KS_HOST_DEVICE inline Range VisibleKeys(const Params& p, const Sequence& s, int64_t query) {
  return VisibleKeys(p, s, query, query);
}

// The page in one column of the sequence's table. The column must hold a key below s.keys.
KS_HOST_DEVICE inline int64_t PageAt(const Params& p, const Sequence& s, int64_t column) {
  return Clamp(p.block_table[s.kv_index * p.max_pages + column], 0, p.pages - 1);
}

// Where a key lies in k and in v.
struct KeyPlace {
  int64_t outer = 0;
  int64_t token = 0;

  KS_HOST_DEVICE int64_t Offset(const Strides& strides, int64_t kv_head) const {
    return strides.At(outer, token, kv_head);
  }
};

// `key` is below s.keys.
KS_HOST_DEVICE inline KeyPlace LocateKey(const Params& p, const Sequence& s, int64_t key) {
  if (!p.paged()) return {s.kv_index, s.k_start + key};
  const int64_t column = key / p.kv_tokens;
  return {PageAt(p, s, column), key - column * p.kv_tokens};
}

// Numbers the tiles of all sequences without reading their lengths on the host, where each query
// makes `rows_per_query` rows and a tile holds `tile_rows`. Packed sequence i starts at tile
// (its first row) / tile_rows + i, which leaves at most one idle tile after each sequence.
struct QueryTiling {
  int64_t tile_rows = 1;
  int64_t rows_per_query = 1;

  struct Tile {
    int64_t sequence = 0;
    int64_t first_row = 0;  // At or past the sequence's rows in an idle tile.
  };

  KS_HOST_DEVICE int64_t Count(const Params& p) const {
    if (p.batch == 0) return 0;
    const int64_t rows = p.q_tokens * rows_per_query;
    return p.packed_q() ? rows / tile_rows + p.batch : p.batch * CeilDiv(rows, tile_rows);
  }

  // `tile` is below Count(p).
  KS_HOST_DEVICE Tile Locate(const Params& p, int64_t tile) const {
    if (!p.packed_q()) {
      const int64_t tiles = CeilDiv(p.q_tokens * rows_per_query, tile_rows);
      return {tile / tiles, tile % tiles * tile_rows};
    }
    int64_t sequence = 0;
    int64_t first_tile = 0;
    for (int64_t end = p.batch; end - sequence > 1;) {
      const int64_t middle = (sequence + end) / 2;
      const int64_t start =
          Clamp(p.cu_seqlens_q[middle], 0, p.q_tokens) * rows_per_query / tile_rows + middle;
      if (start <= tile) {
        sequence = middle;
        first_tile = start;
      } else {
        end = middle;
      }
    }
    return {sequence, (tile - first_tile) * tile_rows};
  }
};

}  // namespace kernelserve::attention
