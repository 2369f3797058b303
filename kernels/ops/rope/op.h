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
// The position of padding, and the slot of a token that is not appended.
inline constexpr int64_t kAbsent = -1;

// What the index inputs hold for one token. None of it has been checked.
struct Token {
  int64_t index = 0;
  int64_t position = kAbsent;
  int64_t slot = kAbsent;
  int64_t sequence = 0;
};

// Where a token goes. With an error it goes nowhere, as padding does.
struct Placement {
  bool live = false;
  int64_t slot = kAbsent;
  ErrorWord error = {};
};

// One of a token's heads, which lie in qkv in this order: the queries', the keys', the values'.
struct Head {
  const void* norm_weight;  // This and the next two may be null.
  void* out;
  void* cache;
  int64_t index;  // Among the `count` heads of its kind.
  int64_t count;
  bool rotates;
};

// Plain data, which device code can take by value.
struct Params {
  int64_t tokens = 0;
  int64_t sequence_length = 1;  // S.
  int64_t q_heads = 0;
  int64_t kv_heads = 0;
  int head_dim = 0;
  int rotary_dim = 0;
  int64_t max_positions = 0;  // The rows of cos_sin.
  int64_t pages = 0;
  int64_t page_size = 1;
  int64_t table_rows = 0;
  int64_t table_columns = 0;
  DType dtype = DType::kF32;
  float eps = 0;
  bool interleaved = false;
  bool paged = false;  // There is a block_table, though an empty one may have no address.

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

  KS_HOST_DEVICE int64_t heads() const { return q_heads + 2 * kv_heads; }

  KS_HOST_DEVICE Head HeadAt(int64_t head) const {
    if (head < q_heads) return {q_norm_weight, q, nullptr, head, q_heads, true};
    head -= q_heads;
    if (head < kv_heads) return {k_norm_weight, k, k_cache, head, kv_heads, true};
    return {nullptr, v, v_cache, head - kv_heads, kv_heads, false};
  }

  KS_HOST_DEVICE Token Read(int64_t token) const {
    const auto load = [token](TensorRef input, int64_t if_absent) {
      return input.data == nullptr ? if_absent : LoadIndex(input.data, input.dtype, token);
    };
    return {token, load(positions, kAbsent), load(slots, kAbsent),
            load(sequence, token / sequence_length)};
  }

  KS_HOST_DEVICE bool HasAngles(const Token& token) const {
    return token.position >= 0 && token.position < max_positions;
  }

  KS_HOST_DEVICE Placement Place(const Token& token) const {
    const auto bad = [](Error code, int64_t where, int64_t value) {
      return Placement{false, kAbsent, {code, where, value}};
    };
    if (token.position == kAbsent) return {};
    if (!HasAngles(token)) return bad(kBadPosition, token.index, token.position);
    if (token.slot < kAbsent || token.slot >= pages * page_size) {
      return bad(kBadSlot, token.index, token.slot);
    }
    if (!paged) return {true, token.slot};
    if (token.sequence < 0 || token.sequence >= table_rows) {
      return bad(kBadSequence, token.index, token.sequence);
    }
    const int64_t column = token.position / page_size;
    if (column >= table_columns) return bad(kPastTable, token.index, token.position);
    const int64_t entry = token.sequence * table_columns + column;
    const int64_t page = LoadIndex(block_table.data, block_table.dtype, entry);
    if (page < 0 || page >= pages) return bad(kBadPage, entry, page);
    return {true, (page - column) * page_size + token.position};
  }
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::rope
