// An attention call as its kernels see it: one plain struct for every layout and option.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/core/kernel.h"

namespace kernelserve::attention {

enum Input : uint8_t {
  kQ,
  kK,
  kV,
  kMask,
  kKvLens,
  kCuSeqlensQ,
  kCuSeqlensK,
  kBlockTable,
  kKvIndex,
};
enum Output : uint8_t { kOut, kLse };

// ErrorWord::code. The position is a flat index into the input that the name gives.
enum Error : uint8_t {
  kBadQueryOffset = 1,
  kBadKeyOffset,
  kLongQuerySequence,  // The position is the sequence, and the value its length.
  kLongKeySequence,    // Likewise.
  kBadKvLen,
  kBadPage,
  kBadKvIndex,
  kBadTargets,  // In the `num_targets` of a variant.
};

inline constexpr int kMaxHeadDim = 1024;
// A window wider than any sequence, and small enough to add to a position.
inline constexpr int64_t kUnbounded = int64_t{1} << 48;

// In elements; the last axis is dense. `outer` steps over sequences, or over the pages of a
// paged cache. It is 0 in a packed tensor, whose tokens count from the tensor's start.
struct Strides {
  int64_t outer = 0;
  int64_t token = 0;
  int64_t head = 0;

  KS_HOST_DEVICE int64_t At(int64_t outer_index, int64_t token_index, int64_t head_index) const {
    return outer_index * outer + token_index * token + head_index * head;
  }
};

// An i32 or i64 input. `data` is null when it is absent, and until Bind.
struct IndexArray {
  const void* data = nullptr;
  bool present = false;
  bool wide = false;

  KS_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// Indexed by positions inside a sequence. Strides are in elements, and 0 where it broadcasts.
struct Mask {
  const void* data = nullptr;
  bool present = false;
  bool additive = false;  // Floating: added to the scores. Otherwise non-zero attends.
  DType dtype = DType::kBool;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  // The offset of key 0 in one query's row.
  KS_HOST_DEVICE int64_t Row(int64_t batch, int64_t head, int64_t query) const {
    return batch * batch_stride + head * head_stride + query * query_stride;
  }
};

struct Params {
  DType dtype = DType::kF32;
  int64_t batch = 0;     // Query sequences.
  int64_t kv_batch = 0;  // Key sequences; differs from `batch` only with kv_index.
  int64_t q_heads = 0;
  int64_t kv_heads = 0;
  int64_t group = 1;  // Query heads per KV head.
  int head_dim = 0;
  int value_dim = 0;

  // The sizes of the token axes: Sq or Tq; Sk, Tk or the page size.
  int64_t q_tokens = 0;
  int64_t kv_tokens = 0;
  // No sequence is longer than these.
  int64_t max_queries = 0;
  int64_t max_keys = 0;
  // With a paged cache: the pages in it, and the columns of the block table.
  int64_t pages = 0;
  int64_t max_pages = 0;

  Strides q_strides, k_strides, v_strides, out_strides, lse_strides;

  float scale = 1;    // Finite, but may be zero or negative.
  float softcap = 0;  // 0 for none.
  // Query i sees keys from d - window_left to d + window_right, where d is i, plus keys - queries
  // if `bottom_right`. A causal problem has a window_right of 0.
  int64_t window_left = kUnbounded;
  int64_t window_right = kUnbounded;
  bool bottom_right = true;

  Mask mask;
  IndexArray kv_lens;  // One for each query sequence.
  IndexArray cu_seqlens_q;
  IndexArray cu_seqlens_k;
  IndexArray block_table;
  IndexArray kv_index;

  const void* q = nullptr;
  const void* k = nullptr;
  const void* v = nullptr;
  void* out = nullptr;
  float* lse = nullptr;  // Null unless asked for.
  ErrorWord* error = nullptr;

  KS_HOST_DEVICE bool packed_q() const { return cu_seqlens_q.present; }
  KS_HOST_DEVICE bool packed_k() const { return cu_seqlens_k.present; }
  KS_HOST_DEVICE bool paged() const { return block_table.present; }
  // True when some input's values must be checked.
  KS_HOST_DEVICE bool has_indices() const {
    return packed_q() || packed_k() || kv_lens.present || kv_index.present;
  }
  // The queries of all sequences together.
  KS_HOST_DEVICE int64_t total_queries() const { return packed_q() ? q_tokens : batch * q_tokens; }
};

// Everything but the pointers.
Params ParamsOf(const Problem& problem);
// `params` with the pointers of one launch.
Params Bind(Params params, const LaunchArgs& args);

// The cost if packed sequences are equally long. That suits a reported rate, but is too hopeful for
// a time estimate.
Cost TypicalCost(const Problem& problem, const Params& p);
// The cost if every sequence is as long as it may be.
Cost WorstCaseCost(const Problem& problem);

}  // namespace kernelserve::attention
