// hstu_attn's rule as runs of positions, which a thread can test with a few comparisons.
#pragma once

#include <algorithm>

#include "kernels/core/arith.h"

namespace kernelserve::relatives {

// The positions from `begin` up to `end`, and those from `extra_begin` up to `extra_end`.
struct Runs {
  int begin = 0;
  int end = 0;
  int extra_begin = 0;
  int extra_end = 0;

  KS_HOST_DEVICE bool Contain(int i) const {
    return (begin <= i && i < end) || (extra_begin <= i && i < extra_end);
  }

  // The same, counted from `origin`.
  KS_HOST_DEVICE Runs From(int origin) const {
    return {begin - origin, end - origin, extra_begin - origin, extra_end - origin};
  }
};

// For one sequence. All numbers are at most 2^30.
struct HstuRule {
  int context;
  int reach;
  int first_target;

  // Where the targets begin inside the context, all tokens share one id and see only themselves.
  KS_HOST_DEVICE static HstuRule Of(int context, int reach, int first_target) {
    return first_target < context ? HstuRule{0, reach, 0} : HstuRule{context, reach, first_target};
  }

  // The extra run is the query itself.
  KS_HOST_DEVICE Runs KeysOf(int query) const {
    if (query < context) return {0, first_target, query, query + 1};
    const int end = std::min(query, first_target);
    return {end - reach < context ? 0 : end - reach, end, query, query + 1};
  }

  // The extra run is the context.
  KS_HOST_DEVICE Runs QueriesOf(int key, int length) const {
    if (key >= first_target) return {key, key + 1};
    const int folded = std::max(key, context - 1);
    return {key, first_target - folded <= reach ? length : folded + reach + 1, 0, context};
  }
};

}  // namespace kernelserve::relatives
