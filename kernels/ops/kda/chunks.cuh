// The recurrence in chunks of 16 tokens, as every GPU kernel runs it.
//
// Let S be the state before a chunk, u[t] = beta·(v - Sᵀk) the update that token t makes, and
// d(s,t) the product of the decays of the tokens after s, up to t. Then
//   u[t]   = beta[t]·(v[t] - Sᵀ(k[t]·d(-1,t)) - Σ A[t][s]·u[s])   over s < t
//   out[t] = scale·(Sᵀ(q[t]·d(-1,t)) + Σ B[t][s]·u[s])            over s <= t
//   next S = d(-1,15)·S + Σ (k[s]·d(s,15))·u[s]ᵀ
// where A[t][s] = k[t]·d(s,t)·k[s] and B[t][s] = q[t]·d(s,t)·k[s]. Neither depends on S, so one
// kernel finds them for all chunks at once, and a second carries the states along.
//
// No decay is ever divided by another: d(s,t) as exp(G[t])·exp(-G[s]) would overflow.
#pragma once

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/backends/gpu/launch.cuh"
#include "kernels/ops/kda/op.h"

namespace kernelserve::kda {

using attention::Sequence;
using Quad = gpu::Vector<float, 4>;

// Lower triangles, indexed [t][s]. The rest of a row is zero, unless that row holds a NaN.
struct alignas(Quad) ChunkMatrices {
  float solve[kChunk][kChunk];  // Turns v - Sᵀ(k·d) into u.
  float read[kChunk][kChunk];   // B.
};

// The same for the backward pass, which needs A itself.
struct alignas(Quad) ChunkProducts {
  float keys[kChunk][kChunk];  // A. Its diagonal means nothing.
  float read[kChunk][kChunk];  // B.
};

// Fills one for each chunk under each head.
Status LaunchChunkProducts(const Params& p, ChunkProducts* all, Stream* stream);

// Where the matrices of a head's first chunk lie. The next chunk's are base.q_heads further on.
__device__ inline int64_t FirstMatrices(const attention::Params& base, const Sequence& sequence,
                                        int64_t head) {
  return FirstChunk(base, sequence) * base.q_heads + head;
}

// The second kernel. Each block takes `columns` columns of one state through its sequence.
struct RecurrenceLaunch {
  void (*kernel)(Params, const ChunkMatrices*);
  int columns;
  int threads;
  int shared_bytes;
  double chunk_seconds;  // At most about this long for one block and chunk.
};

Plan PlanChunks(const Problem& problem, const DeviceInfo& device,
                const RecurrenceLaunch& recurrence);

}  // namespace kernelserve::kda
