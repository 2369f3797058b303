// Checks the values of attention's index inputs, on the host or on a device. Kernels do not
// depend on the outcome (sequence.h clamps), so this may run before, beside or after them.
#pragma once

#include <cstdint>

#include "kernels/lib/attention/sequence.h"

namespace kernelserve::attention {

// One worker's part of a loop: first, first + step, and so on.
struct Share {
  int64_t first = 0;
  int64_t step = 1;
};

template <typename Report>
KS_HOST_DEVICE void CheckOffsets(const IndexArray& offsets, int64_t batch, int64_t tokens,
                                 Error code, Share share, const Report& report) {
  if (!offsets.present) return;
  for (int64_t i = share.first; i <= batch; i += share.step) {
    const int64_t offset = offsets[i];
    // An offset past the end is blamed itself, not the one that follows it.
    const int64_t before = i == 0 ? 0 : offsets[i - 1];
    const bool in_order = i == 0 ? offset == 0 : offset >= before || before > tokens;
    if (!in_order || offset > tokens) report(code, i, offset);
  }
}

template <typename Report>
KS_HOST_DEVICE void CheckLengths(const Params& p, int64_t index, const Report& report) {
  if (p.packed_q()) {
    const int64_t queries = PackedRange(p.cu_seqlens_q, index, p.q_tokens).size();
    if (queries > p.max_queries) report(kLongQuerySequence, index, queries);
  }
  const int64_t kv_index = p.kv_index.present ? p.kv_index[index] : index;
  if (!Range{0, p.kv_batch}.Contains(kv_index)) {
    report(kBadKvIndex, index, kv_index);
    return;
  }
  const int64_t stored =
      p.packed_k() ? PackedRange(p.cu_seqlens_k, kv_index, p.kv_tokens).size() : p.max_keys;
  if (p.kv_lens.present) {
    const int64_t keys = p.kv_lens[index];
    if (keys < 0 || keys > stored || keys > p.max_keys) report(kBadKvLen, index, keys);
  } else if (stored > p.max_keys) {
    report(kLongKeySequence, kv_index, stored);
  }
}

// Columns past a sequence's last key may hold anything.
template <typename Report>
KS_HOST_DEVICE void CheckPages(const Params& p, Share share, const Report& report) {
  for (int64_t i = share.first; i < p.batch * p.max_pages; i += share.step) {
    const int64_t index = i / p.max_pages;
    const int64_t column = i - index * p.max_pages;
    const Sequence s = ResolveSequence(p, index);
    if (s.keys == 0 || column > (s.keys - 1) / p.kv_tokens) continue;
    const int64_t position = s.kv_index * p.max_pages + column;
    const int64_t page = p.block_table[position];
    if (!Range{0, p.pages}.Contains(page)) report(kBadPage, position, page);
  }
}

// Calls report(code, position, value) for each bad value in this worker's share.
template <typename Report>
KS_HOST_DEVICE void CheckIndices(const Params& p, Share share, const Report& report) {
  if (!p.has_indices()) return;
  CheckOffsets(p.cu_seqlens_q, p.batch, p.q_tokens, kBadQueryOffset, share, report);
  CheckOffsets(p.cu_seqlens_k, p.kv_batch, p.kv_tokens, kBadKeyOffset, share, report);
  for (int64_t i = share.first; i < p.batch; i += share.step) CheckLengths(p, i, report);
  if (p.paged()) CheckPages(p, share, report);
}

}  // namespace kernelserve::attention
