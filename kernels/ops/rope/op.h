// rope: from a fused projection to rotated queries and a filled cache, as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/core/index.h"
#include "kernels/core/kernel.h"
#include "kernels/lib/tensor_ref.h"

namespace kernelserve::rope {

enum Input : uint8_t {
  kQkv,
  kPositions,
  kCosSin,
  kQNormWeight,
  kKNormWeight,
  kKCache,
  kVCache,
  kSlots,
  kBlockTable,
  kSequence,
};

// ErrorWord::code. Its position is the token, but for kBadPage an element of block_table.
enum Error : uint8_t { kBadPosition = 1, kBadSlot, kBadSequence, kPastTable, kBadPage };

inline constexpr int kMaxHeadDim = 1024;
inline constexpr int kMaxHeads = 1 << 16;  // Of each kind.
// The position of padding, and the slot of a token that is not appended.
inline constexpr int64_t kAbsent = -1;

// Where in the caches a token goes. With an error it goes nowhere, as padding does.
struct Placement {
  int64_t row = kAbsent;  // Of its first head, in rows of D values.
  ErrorWord error = {};
};

// One of a token's heads, which lie in qkv in this order: the queries', the keys', the values'.
struct Head {
  const void* norm_weight;  // This and the next two may be null.
  void* out;
  void* cache;
  int index;  // Among the `count` heads of its kind.
  int count;
  bool rotates;
};

// Plain data, which device code can take by value.
struct Params {
  int64_t tokens = 0;
  int64_t sequence_length = 1;  // S.
  int q_heads = 0;
  int kv_heads = 0;
  int value_heads = 0;  // 0 with a latent cache, and otherwise kv_heads.
  int head_dim = 0;
  int rotary_dim = 0;
  int rotary_start = 0;       // Where in a head the values that rotate start.
  int64_t max_positions = 0;  // The rows of cos_sin.
  int64_t pages = 0;
  int64_t page_size = 1;
  int64_t table_rows = 0;
  int64_t table_columns = 0;
  DType dtype = DType::kF32;
  float eps = 0;
  bool interleaved = false;
  bool heads_first = false;  // In a page of the caches.
  bool cached = false;       // There are caches, though empty ones may have no address.

  // One launch's data, which Bind sets. What a call leaves out is null.
  TensorRef positions, slots, block_table, sequence;
  const void* qkv = nullptr;
  const float* cos_sin = nullptr;
  const void* q_norm_weight = nullptr;
  const void* k_norm_weight = nullptr;
  void* q = nullptr;
  void* k = nullptr;
  void* v = nullptr;
  void* k_cache = nullptr;
  void* v_cache = nullptr;

  Params Bind(const LaunchArgs& args) const;

  KS_HOST_DEVICE int heads() const { return q_heads + kv_heads + value_heads; }

  KS_HOST_DEVICE Head HeadAt(int head) const {
    if (head < q_heads) return {q_norm_weight, q, nullptr, head, q_heads, true};
    head -= q_heads;
    if (head < kv_heads) return {k_norm_weight, k, k_cache, head, kv_heads, true};
    return {nullptr, v, v_cache, head - kv_heads, kv_heads, false};
  }

  // Unchecked. It is read once, since memory that a client shares may change.
  KS_HOST_DEVICE int64_t PositionOf(int64_t token) const {
    return LoadIndex(positions.data, positions.dtype, token);
  }

  KS_HOST_DEVICE bool HasAngles(int64_t position) const {
    return position >= 0 && position < max_positions;
  }

  KS_HOST_DEVICE Placement InPage(int64_t page, int64_t offset) const {
    return {page * page_size * kv_heads + offset * (heads_first ? 1 : kv_heads)};
  }

  // `row` is a Placement's.
  KS_HOST_DEVICE int64_t CacheRow(int64_t row, const Head& head) const {
    return row + head.index * (heads_first ? page_size : 1);
  }

  // Without `appends`, it only checks the position.
  KS_HOST_DEVICE Placement Place(int64_t token, int64_t position, bool appends) const {
    const auto bad = [](Error code, int64_t where, int64_t value) {
      return Placement{kAbsent, {code, where, value}};
    };
    if (position == kAbsent) return {};
    if (!HasAngles(position)) return bad(kBadPosition, token, position);
    if (!appends) return {};
    if (slots.data != nullptr) {
      const int64_t slot = LoadIndex(slots.data, slots.dtype, token);
      if (slot < kAbsent || slot >= pages * page_size) return bad(kBadSlot, token, slot);
      return slot == kAbsent ? Placement{} : InPage(slot / page_size, slot % page_size);
    }
    const int64_t row = sequence.data != nullptr ? LoadIndex(sequence.data, sequence.dtype, token)
                                                 : token / sequence_length;
    if (row < 0 || row >= table_rows) return bad(kBadSequence, token, row);
    const int64_t column = position / page_size;
    if (column >= table_columns) return bad(kPastTable, token, position);
    const int64_t entry = row * table_columns + column;
    const int64_t page = LoadIndex(block_table.data, block_table.dtype, entry);
    if (page < 0 || page >= pages) return bad(kBadPage, entry, page);
    return InPage(page, position - column * page_size);
  }
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::rope
