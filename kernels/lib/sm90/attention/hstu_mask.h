// hstu_attn's mask as ranges of positions, which a thread can test with a few comparisons.
#pragma once

#include <algorithm>

#include "kernels/core/arith.h"

namespace kernelserve::attention::fmha {

// The positions from `begin` up to `end`, and those from `extra_begin` up to `extra_end`.
struct Ranges {
  int begin = 0;
  int end = 0;
  int extra_begin = 0;
  int extra_end = 0;

  KS_HOST_DEVICE bool Contains(int i) const {
    return (begin <= i && i < end) || (extra_begin <= i && i < extra_end);
  }

  // The same, counted from `origin`.
  KS_HOST_DEVICE Ranges From(int origin) const {
    return {begin - origin, end - origin, extra_begin - origin, extra_end - origin};
  }
};

// For one sequence. All numbers are at most 2^30.
struct HstuMask {
  int context;
  int max_attn_len;
  int first_target;

  // Where the targets begin inside the context, all tokens share one id and see only themselves.
  KS_HOST_DEVICE static HstuMask Of(int context, int max_attn_len, int first_target) {
    return first_target < context ? HstuMask{0, max_attn_len, 0}
                                  : HstuMask{context, max_attn_len, first_target};
  }

  // The extra range is the query itself.
  KS_HOST_DEVICE Ranges KeysOf(int query) const {
    if (query < context) return {0, first_target, query, query + 1};
    const int end = std::min(query, first_target);
    return {end - max_attn_len < context ? 0 : end - max_attn_len, end, query, query + 1};
  }

  // The extra range is the context.
  KS_HOST_DEVICE Ranges QueriesOf(int key, int length) const {
    if (key >= first_target) return {key, key + 1};
    const int folded = std::max(key, context - 1);
    return {key, first_target - folded <= max_attn_len ? length : folded + max_attn_len + 1, 0,
            context};
  }
};

}  // namespace kernelserve::attention::fmha
