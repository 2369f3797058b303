// What a call with index inputs needs beside its main loop, on the host or on a device: it checks
// their values, and fills in padding. Kernels do not depend on the check (sequence.h clamps), so
// both may run before, beside or after them.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/lib/attention/sequence.h"

namespace kernelserve::attention {

// One worker's part of a loop: first, first + step, and so on.
struct Share {
  int64_t first = 0;
  int64_t step = 1;
};

KS_HOST_DEVICE inline void KeepFirst(ErrorWord& found, Error code, int64_t at, int64_t value) {
  if (found.code == 0) found = {code, at, value};
}

KS_HOST_DEVICE inline void CheckOffsets(const IndexArray& offsets, int64_t batch, int64_t tokens,
                                        Error code, Share share, ErrorWord& found) {
  if (!offsets.present) return;
  for (int64_t i = share.first; i <= batch; i += share.step) {
    const int64_t offset = offsets[i];
    // An offset past the end is blamed itself, not the one that follows it.
    const int64_t before = i == 0 ? 0 : offsets[i - 1];
    const bool in_order = i == 0 ? offset == 0 : offset >= before || before > tokens;
    if (!in_order || offset > tokens) KeepFirst(found, code, i, offset);
  }
}

KS_HOST_DEVICE inline void CheckLengths(const Params& p, int64_t index, ErrorWord& found) {
  if (p.packed_q()) {
    const int64_t queries = PackedRange(p.cu_seqlens_q, index, p.q_tokens).size();
    if (queries > p.max_queries) KeepFirst(found, kLongQuerySequence, index, queries);
  }
  const int64_t kv_index = p.kv_index.present ? p.kv_index[index] : index;
  if (!Range{0, p.kv_batch}.Contains(kv_index)) {
    KeepFirst(found, kBadKvIndex, index, kv_index);
    return;
  }
  const int64_t stored =
      p.packed_k() ? PackedRange(p.cu_seqlens_k, kv_index, p.kv_tokens).size() : p.max_keys;
  if (p.kv_lens.present) {
    const int64_t keys = p.kv_lens[index];
    if (keys < 0 || keys > stored || keys > p.max_keys) KeepFirst(found, kBadKvLen, index, keys);
  } else if (stored > p.max_keys) {
    KeepFirst(found, kLongKeySequence, kv_index, stored);
  }
}

// Columns past a sequence's last key may hold anything.
KS_HOST_DEVICE inline void CheckPages(const Params& p, Share share, ErrorWord& found) {
  for (int64_t i = share.first; i < p.batch * p.max_pages; i += share.step) {
    const int64_t index = i / p.max_pages;
    const int64_t column = i - index * p.max_pages;
    const Sequence s = ResolveSequence(p, index);
    if (s.keys == 0 || column > (s.keys - 1) / p.kv_tokens) continue;
    const int64_t position = s.kv_index * p.max_pages + column;
    const int64_t page = p.block_table[position];
    if (!Range{0, p.pages}.Contains(page)) KeepFirst(found, kBadPage, position, page);
  }
}

// Puts the first bad value of this worker's share in `found`, unless that holds one already.
KS_HOST_DEVICE inline void CheckIndices(const Params& p, Share share, ErrorWord& found) {
  if (!p.has_indices()) return;
  CheckOffsets(p.cu_seqlens_q, p.batch, p.q_tokens, kBadQueryOffset, share, found);
  CheckOffsets(p.cu_seqlens_k, p.kv_batch, p.kv_tokens, kBadKeyOffset, share, found);
  for (int64_t i = share.first; i < p.batch; i += share.step) CheckLengths(p, i, found);
  if (p.paged()) CheckPages(p, share, found);
}

// The tensors that a call writes, each laid out like the tensor of Params that it is named after.
// Those that it does not write are null.
struct Results {
  void* out = nullptr;
  float* lse = nullptr;
  void* dq = nullptr;
  void* dk = nullptr;
  void* dv = nullptr;
};

KS_HOST_DEVICE inline Results ForwardResults(const Params& p) { return {p.out, p.lse}; }

// The tokens after the last sequence; none unless the tensor is packed.
KS_HOST_DEVICE inline Range PaddingOf(const IndexArray& offsets, int64_t batch, int64_t tokens) {
  return {offsets.present ? Clamp(offsets[batch], 0, tokens) : tokens, tokens};
}

// Zeroes some tokens of a packed tensor, 16 bytes at a time between its unaligned ends.
KS_HOST_DEVICE inline void ZeroTokens(void* tensor, Range tokens, int64_t token_bytes,
                                      Share share) {
  struct alignas(16) Chunk {
    uint64_t low, high;
  };
  constexpr int64_t kChunkBytes = sizeof(Chunk);
  if (tensor == nullptr) return;
  char* const first = static_cast<char*>(tensor) + tokens.begin * token_bytes;
  const int64_t bytes = tokens.size() * token_bytes;
  const auto to_aligned = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(first) % kChunkBytes);
  const int64_t head = Clamp(to_aligned, 0, bytes);
  const int64_t chunks = (bytes - head) / kChunkBytes;
  for (int64_t i = share.first; i < chunks; i += share.step) {
    reinterpret_cast<Chunk*>(first + head)[i] = {0, 0};
  }
  for (int64_t i = share.first; i < bytes - chunks * kChunkBytes; i += share.step) {
    first[i < head ? i : i + chunks * kChunkBytes] = 0;
  }
}

// A packed tensor may hold tokens after its last offset, as a batch of a fixed size does. No kernel
// visits this padding. It gets the results of a query that sees no key, or of a key that none sees.
KS_HOST_DEVICE inline void FillPadding(const Params& p, const Results& results, Share share) {
  const int64_t size = p.dtype == DType::kF32 ? 4 : 2;
  if (const Range queries = PaddingOf(p.cu_seqlens_q, p.batch, p.q_tokens); queries.size() > 0) {
    ZeroTokens(results.out, queries, size * p.out_strides.token, share);
    ZeroTokens(results.dq, queries, size * p.q_strides.token, share);
    for (int64_t head = 0; results.lse != nullptr && head < p.q_heads; ++head) {
      for (int64_t token = queries.begin + share.first; token < queries.end; token += share.step) {
        results.lse[p.lse_strides.At(0, token, head)] = -INFINITY;
      }
    }
  }
  if (const Range keys = PaddingOf(p.cu_seqlens_k, p.kv_batch, p.kv_tokens); keys.size() > 0) {
    ZeroTokens(results.dk, keys, size * p.k_strides.token, share);
    ZeroTokens(results.dv, keys, size * p.v_strides.token, share);
  }
}

}  // namespace kernelserve::attention
