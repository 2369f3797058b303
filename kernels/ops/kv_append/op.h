// The `kv_append` operator as its kernels see it.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/core/kernel.h"
#include "kernels/lib/attention/params.h"

namespace kernelserve::kv_append {

enum Input : uint8_t { kK, kV, kKCache, kVCache, kSlots };

// ErrorWord::code. The position is the token.
inline constexpr uint32_t kBadSlot = 1;
inline constexpr int64_t kSkippedSlot = -1;

// Numbers the rows (one head of one token) of a tensor that holds its tokens in runs: the pages
// of a cache, or the sequences of a batch.
struct Rows {
  int64_t run = 1;
  int64_t heads = 0;
  bool heads_first = false;

  KS_HOST_DEVICE int64_t At(int64_t token, int64_t head) const {
    return heads_first ? (token / run * heads + head) * run + token % run : token * heads + head;
  }
};

struct Params {
  int64_t tokens = 0;
  int64_t capacity = 0;  // The cache's slots.
  int64_t heads = 0;
  int64_t k_row_bytes = 0;
  int64_t v_row_bytes = 0;
  Rows source;
  Rows cache;
  attention::IndexArray slots;  // Its data is set for each launch.

  KS_HOST_DEVICE bool IsLegal(int64_t slot) const {
    return slot >= kSkippedSlot && slot < capacity;
  }
};

Params ParamsOf(const Problem& problem);

}  // namespace kernelserve::kv_append
