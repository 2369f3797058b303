// A packed tensor may hold tokens after its last offset, as a batch of a fixed size does. No kernel
// visits this padding, so it is filled in here, on the host or on a device.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/lib/attention/check.h"

namespace kernelserve::attention {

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

// Gives padding the results of a query that sees no key, or of a key that no query sees.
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
