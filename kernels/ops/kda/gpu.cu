// kda.portable: the recurrence in chunks of 16 tokens.
//
// Let S be the state before a chunk, u[t] = beta·(v - Sᵀk) the update that token t makes, and
// d(s,t) the product of the decays of the tokens after s, up to t. Then
//   u[t]   = beta[t]·(v[t] - Sᵀ(k[t]·d(-1,t)) - Σ A[t][s]·u[s])   over s < t
//   out[t] = scale·(Sᵀ(q[t]·d(-1,t)) + Σ B[t][s]·u[s])            over s <= t
// where A[t][s] = k[t]·d(s,t)·k[s] and B[t][s] = q[t]·d(s,t)·k[s]. Neither depends on S, so one
// kernel finds them for all chunks at once, and a second carries the states along.
//
// Decays are only ever multiplied. Splitting d(s,t) into exp(G[t])·exp(-G[s]) would overflow.
#include <algorithm>

#include "kernels/backends/gpu/reduce.cuh"
#include "kernels/core/registry.h"
#include "kernels/ops/attention/device.cuh"
#include "kernels/ops/kda/op.h"

namespace kernelserve::kda {
namespace {

using attention::Sequence;
using Quad = gpu::Vector<float, 4>;

constexpr int kChunk = 16;
constexpr int kThreads = kChunk * kChunk;
static_assert(kThreads >= kMaxKeyDim, "a thread keeps one row of the state");
// A block carries this many columns of a state.
constexpr int kColumns = kChunk;
// The state's rows pass through shared memory this many at a time.
constexpr int kRows = 128;

// Only the entries with s <= t count.
struct ChunkMatrices {
  float solve[kChunk][kChunk];  // Turns v - Sᵀ(k·d) into u.
  float read[kChunk][kChunk];   // B.
};

__host__ __device__ attention::QueryTiling Chunks() { return {kChunk, 1}; }

// One channel of one token. A token past the end neither decays the state nor adds to it.
struct Channel {
  float q = 0;
  float k = 0;
  float decay = 1;
};

__device__ Channel LoadChannel(const Params& p, const Sequence& s, int64_t token, int64_t head,
                               int channel) {
  const attention::Params& base = p.base;
  if (token >= s.queries || channel >= base.head_dim) return {};
  const int64_t at = s.QueryOffset(base.q_strides, token, head) + channel;
  return {gpu::LoadFloat(base.q, base.dtype, at), gpu::LoadFloat(base.k, base.dtype, at),
          expf(gpu::LoadFloat(p.g, p.g_dtype, at))};
}

// A block for each chunk and head. kChunk lanes share the channels of column s of A and B.
__global__ void __launch_bounds__(kThreads) MatricesKernel(const Params p, ChunkMatrices* all) {
  __shared__ float q[kChunk][kChunk], k[kChunk][kChunk], decay[kChunk][kChunk];
  __shared__ float overlap[kChunk][kChunk];  // A.
  __shared__ float beta[kChunk];
  const int64_t head = blockIdx.x % p.base.q_heads;
  const auto chunk = Chunks().Locate(p.base, blockIdx.x / p.base.q_heads);
  const Sequence sequence = ResolveSequence(p.base, chunk.sequence);
  if (chunk.first_row >= sequence.queries) return;
  const int s = static_cast<int>(threadIdx.x) / kChunk;
  const int lane = static_cast<int>(threadIdx.x) % kChunk;
  const int64_t token = chunk.first_row + s;

  float a[kChunk] = {};
  float b[kChunk] = {};
  for (int first = 0; first < p.base.head_dim; first += kChunk) {
    const Channel own = LoadChannel(p, sequence, token, head, first + lane);
    __syncthreads();
    q[s][lane] = own.q;
    k[s][lane] = own.k;
    decay[s][lane] = own.decay;
    __syncthreads();
    float faded = own.k;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      if (t < s) continue;
      if (t > s) faded *= decay[t][lane];
      a[t] += k[t][lane] * faded;
      b[t] += q[t][lane] * faded;
    }
  }
  ChunkMatrices& matrices = all[blockIdx.x];
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    const float a_sum = gpu::LaneSum<kChunk>(a[t]);
    const float b_sum = gpu::LaneSum<kChunk>(b[t]);
    if (lane != t) continue;
    overlap[t][s] = a_sum;
    matrices.read[t][s] = b_sum;
  }
  if (lane == 0) {
    const bool present = token < sequence.queries;
    beta[s] =
        present ? gpu::LoadFloat(p.beta, p.beta_dtype, p.BetaOffset(sequence, token, head)) : 0;
  }
  __syncthreads();

  // Forward substitution, a column for each thread.
  if (s > 0) return;
  float column[kChunk];
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    float rest = t == lane ? 1 : 0;
#pragma unroll
    for (int r = 0; r < t; ++r) rest -= r >= lane ? overlap[t][r] * column[r] : 0;
    matrices.solve[t][lane] = column[t] = beta[t] * rest;
  }
}

struct alignas(Quad) CarryShared {
  // Each has the state's rows along its last axis. The spare quad spreads a column over banks.
  float q[kChunk][kRows + 4];
  float k[kChunk][kRows + 4];
  float state[kColumns][kRows + 4];
  float residual[kChunk][kColumns];
  float update[kChunk][kColumns];
};

// Carries kColumns columns of one state through its sequence. A thread keeps one row of them, and
// also gives one token's output in one column.
class Carrier {
 public:
  __device__ Carrier(const Params& p, CarryShared& shared, int64_t stream, int first_column)
      : p_(p),
        shared_(shared),
        sequence_(ResolveSequence(p.base, stream / p.base.q_heads)),
        head_(stream % p.base.q_heads),
        first_column_(first_column) {}

  __device__ void Run(const ChunkMatrices* all) {
    const attention::Params& base = p_.base;
    const int columns = Row() < base.head_dim ? base.value_dim - first_column_ : 0;
    const int64_t state_at = p_.StateOffset(sequence_.index, head_, Row()) + first_column_;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const bool given = p_.initial_state != nullptr && j < columns;
      state_[j] = given ? gpu::LoadFloat(p_.initial_state, p_.initial_dtype, state_at + j) : 0;
    }
    // As QueryTiling numbers them.
    int64_t chunk = base.packed_q() ? sequence_.q_start / kChunk + sequence_.index
                                    : sequence_.index * CeilDiv(base.q_tokens, kChunk);
    for (int64_t first = 0; first < sequence_.queries; first += kChunk, ++chunk) {
      Advance(first, all[chunk * base.q_heads + head_]);
    }
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      if (j < columns) p_.final_state[state_at + j] = state_[j];
    }
  }

 private:
  __device__ static int Row() { return static_cast<int>(threadIdx.x); }
  __device__ static int Token() { return Row() / kColumns; }
  __device__ static int Column() { return Row() % kColumns; }

  __device__ void Advance(int64_t first, const ChunkMatrices& matrices) {
    const attention::Params& base = p_.base;
    Channel channels[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t)
      channels[t] = LoadChannel(p_, sequence_, first + t, head_, Row());
    const bool present =
        first + Token() < sequence_.queries && first_column_ + Column() < base.value_dim;
    const int64_t at =
        sequence_.QueryOffset(base.out_strides, first + Token(), head_) + first_column_ + Column();
    const float value = present ? gpu::LoadFloat(base.v, base.dtype, at) : 0;

    float predicted = 0;
    float out = 0;
    for (int rows = 0; rows < base.head_dim; rows += kRows) {
      if (rows > 0) __syncthreads();
      if (Row() / kRows * kRows == rows) Stage(channels);
      __syncthreads();
      ReadState(base.head_dim - rows < kRows ? base.head_dim - rows : kRows, predicted, out);
    }
    shared_.residual[Token()][Column()] = value - predicted;
    __syncthreads();
    float update = 0;
    for (int s = 0; s <= Token(); ++s)
      update += matrices.solve[Token()][s] * shared_.residual[s][Column()];
    shared_.update[Token()][Column()] = present ? update : 0;
    __syncthreads();
    for (int s = 0; s <= Token(); ++s)
      out += matrices.read[Token()][s] * shared_.update[s][Column()];
    if (present) gpu::StoreFloat(base.out, base.dtype, at, out * base.scale);

    if (Row() >= base.head_dim) return;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        state_[j] = state_[j] * channels[t].decay + channels[t].k * shared_.update[t][j];
      }
    }
  }

  // This thread's row of the state, and its channel of q and k as faded since the chunk's start.
  __device__ void Stage(const Channel (&channels)[kChunk]) {
    float faded = 1;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      faded *= channels[t].decay;
      shared_.q[t][Row() % kRows] = channels[t].q * faded;
      shared_.k[t][Row() % kRows] = channels[t].k * faded;
    }
#pragma unroll
    for (int j = 0; j < kColumns; ++j) shared_.state[j][Row() % kRows] = state_[j];
  }

  __device__ void ReadState(int rows, float& by_key, float& by_query) const {
#pragma unroll 4
    for (int row = 0; row < rows; row += 4) {
      const Quad state = *reinterpret_cast<const Quad*>(&shared_.state[Column()][row]);
      const Quad k = *reinterpret_cast<const Quad*>(&shared_.k[Token()][row]);
      const Quad q = *reinterpret_cast<const Quad*>(&shared_.q[Token()][row]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        by_key += k.values[i] * state.values[i];
        by_query += q.values[i] * state.values[i];
      }
    }
  }

  const Params& p_;
  CarryShared& shared_;
  Sequence sequence_;
  int64_t head_;
  int first_column_;
  float state_[kColumns];
};

__global__ void __launch_bounds__(kThreads) CarryKernel(const Params p, const ChunkMatrices* all) {
  __shared__ CarryShared shared;
  const int bands = CeilDiv(p.base.value_dim, kColumns);
  Carrier(p, shared, blockIdx.x / bands, static_cast<int>(blockIdx.x % bands) * kColumns).Run(all);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Binder binder(problem);
  const attention::Params& base = binder.params().base;
  const int64_t bands = CeilDiv(base.value_dim, kColumns);
  const int64_t chunks = bands == 0 ? 0 : Chunks().Count(base) * base.q_heads;
  const int64_t carriers = bands * base.batch * base.q_heads;
  // A block takes about this long for a chunk, and a sequence's chunks come one after another.
  constexpr double kChunkSeconds = 1e-5;
  const int64_t steps = std::max((chunks * (bands + 1) + carriers) / device.processors,
                                 std::min(chunks, CeilDiv(base.max_queries, kChunk)));
  return Plan{
      .workspace_bytes = chunks * int64_t{sizeof(ChunkMatrices)},
      .estimated_seconds =
          EstimateSeconds(problem.cost, device, 1) + kChunkSeconds * static_cast<double>(steps),
      .launch = [=](const LaunchArgs& args) -> Status {
        const Params p = binder.Bind(args);
        auto* const matrices = args.workspace_at<ChunkMatrices>(0);
        KS_RETURN_IF_ERROR(attention::LaunchIndexCheck(p.base, args.stream));
        KS_RETURN_IF_ERROR(
            gpu::Launch(MatricesKernel, {chunks, kThreads}, args.stream, p, matrices));
        return gpu::Launch(CarryKernel, {carriers, kThreads}, args.stream, p, matrices);
      },
  };
}

const bool kRegistered = RegisterKernel({
    .op = "kda",
    .name = "kda.portable",
    .doc = "Chunks of 16 tokens in f32, for any GPU. Not yet run on a GPU.",
    .backend = gpu::kBackend,
    .plan = PlanPortable,
});

}  // namespace
}  // namespace kernelserve::kda
