// The aligned copy through which the prefill kernel reads a paged cache whose head size is not a
// multiple of 8. Only keys that the call can see are copied, however large the cache is.
#pragma once

#include "kernels/lib/attention/params.h"

namespace kernelserve::attention::hopper::prefill {

inline constexpr int kAlignedChannels = 8;

inline bool NeedsPageCopy(const Params& p) {
  return p.paged() && (p.head_dim % kAlignedChannels != 0 || p.value_dim % kAlignedChannels != 0);
}

// The same call on the copy, but for the pointers k and v. The copy has the smaller of two forms:
// max_keys tokens for each sequence and no block table, or else the cache's own pages.
inline Params WithCopiedPages(Params p) {
  if (p.batch * p.max_keys <= p.pages * p.kv_tokens) {
    p.block_table = {};
    p.kv_index = {};
    p.kv_batch = p.batch;
    p.kv_tokens = p.max_keys;
    p.pages = 0;
    p.max_pages = 0;
  }
  const auto strides_for = [&](int dim) {
    const int64_t pitch = RoundUp(dim, kAlignedChannels);
    return Strides{p.kv_tokens * p.kv_heads * pitch, p.kv_heads * pitch, pitch};
  };
  p.k_strides = strides_for(p.head_dim);
  p.v_strides = strides_for(p.value_dim);
  return p;
}

}  // namespace kernelserve::attention::hopper::prefill
