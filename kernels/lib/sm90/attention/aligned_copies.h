// TMA and the 16-byte stores need rows that start at multiples of 16 bytes. A tensor whose head
// size is not a multiple of 8 goes through a copy in the workspace that has room between its rows.
#pragma once

#include "kernels/lib/attention/params.h"

namespace kernelserve::attention::fmha::prefill {

// A paged cache needs such a copy too. Only keys that the call can see are copied, however large
// the cache is.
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

class AlignedCopies {
 public:
  AlignedCopies() = default;
  // Adds the copies that the problem needs, usually none, to `workspace`.
  AlignedCopies(const Problem& problem, BufferLayout& workspace);

  // Enqueues the copies of the inputs, and points `p` at them and at the copy of the output.
  Status CopyIn(const LaunchArgs& args, Params& p) const;
  // Likewise for a paged cache, which CopyIn leaves alone. This may take the block table out of
  // `p`.
  Status CopyPages(const LaunchArgs& args, Params& p) const;
  Status CopyOut(const LaunchArgs& args) const;

 private:
  struct Copy {
    int64_t rows = 0;
    int64_t dim = 0;
    int64_t offset = 0;  // In the workspace.
  };

  Copy q_, k_, v_, out_;
  int64_t page_bytes_ = 0;  // Of the copies of a paged k and v, if there are any.
};

}  // namespace kernelserve::attention::fmha::prefill
