// kda.portable: carries the states in f32, without the matrix units.
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/kda/chunks.cuh"

namespace kernelserve::kda {
namespace {

constexpr int kThreads = kChunk * kChunk;
static_assert(kThreads >= kMaxKeyDim, "a thread keeps one row of the state");
// A block carries this many columns of a state.
constexpr int kColumns = kChunk;
// The state's rows pass through shared memory this many at a time.
constexpr int kRows = 128;

// One channel of a chunk. A token past the end neither decays the state nor adds to it.
struct Channel {
  float q[kChunk];
  float k[kChunk];
  float g[kChunk];
};

// `count` elements that are `step` apart, and then zeros. All the loads start before any is used.
__device__ void LoadTokens(const void* data, DType dtype, int64_t first, int64_t step,
                           int64_t count, float (&values)[kChunk]) {
  if (dtype == DType::kF32) {
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      values[t] = t < count ? static_cast<const float*>(data)[first + t * step] : 0;
    }
    return;
  }
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    const uint32_t bits = t < count ? static_cast<const uint16_t*>(data)[first + t * step] : 0;
    const float half = gpu::Unpack2<gpu::Half>(bits).x;
    values[t] = dtype == DType::kF16 ? half : gpu::Unpack2<gpu::BFloat16>(bits).x;
  }
}

struct alignas(Quad) StateShared {
  // Each has the state's rows along its last axis. The spare quad spreads a column over banks.
  float q[kChunk][kRows + 4];
  float k[kChunk][kRows + 4];
  float state[kColumns][kRows + 4];
  float residual[kChunk][kColumns];
  float update[kChunk][kColumns];
};

// Carries kColumns columns of one state through its sequence. A thread keeps one row of them, and
// also gives one token's output in one column.
class StateBlock {
 public:
  __device__ StateBlock(const Params& p, StateShared& shared, int64_t sequence_head,
                        int first_column)
      : p_(p),
        shared_(shared),
        sequence_(ResolveSequence(p.base, sequence_head / p.base.q_heads)),
        head_(sequence_head % p.base.q_heads),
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
    all += FirstMatrices(base, sequence_, head_);
    for (int64_t first = 0; first < sequence_.queries; first += kChunk, all += base.q_heads) {
      Advance(first, *all);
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

  __device__ Channel LoadChannel(int64_t first) const {
    const attention::Params& base = p_.base;
    const int64_t at = sequence_.QueryOffset(base.q_strides, first, head_) + Row();
    const int64_t count = Row() < base.head_dim ? sequence_.queries - first : 0;
    Channel channel;
    LoadTokens(base.q, base.dtype, at, base.q_strides.token, count, channel.q);
    LoadTokens(base.k, base.dtype, at, base.q_strides.token, count, channel.k);
    LoadTokens(p_.g, p_.g_dtype, at, base.q_strides.token, count, channel.g);
    return channel;
  }

  __device__ void Advance(int64_t first, const ChunkMatrices& matrices) {
    const attention::Params& base = p_.base;
    const Channel channel = LoadChannel(first);
    const bool present =
        first + Token() < sequence_.queries && first_column_ + Column() < base.value_dim;
    const int64_t at =
        sequence_.QueryOffset(base.out_strides, first + Token(), head_) + first_column_ + Column();
    const float value = present ? gpu::LoadFloat(base.v, base.dtype, at) : 0;

    float predicted = 0;
    float out = 0;
    for (int rows = 0; rows < base.head_dim; rows += kRows) {
      if (rows > 0) __syncthreads();
      if (Row() / kRows * kRows == rows) Stage(channel);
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

    if (Row() < base.head_dim) UpdateState(channel);
  }

  // One exponential for the whole chunk, as the errors of many would add up in a lasting state.
  __device__ void UpdateState(const Channel& channel) {
    float added[kColumns] = {};
    float later = 0;  // The sum of g after token t.
#pragma unroll
    for (int t = kChunk - 1; t >= 0; --t) {
      const float k = channel.k[t] * expf(later);
      later += channel.g[t];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) added[j] += k * shared_.update[t][j];
    }
    const float decay = expf(later);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) state_[j] = state_[j] * decay + added[j];
  }

  // This thread's row of the state, and its channel of q and k as decayed since the chunk's start.
  __device__ void Stage(const Channel& channel) {
    float so_far = 0;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const float decayed = expf(so_far += channel.g[t]);
      shared_.q[t][Row() % kRows] = channel.q[t] * decayed;
      shared_.k[t][Row() % kRows] = channel.k[t] * decayed;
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
  StateShared& shared_;
  Sequence sequence_;
  int64_t head_;
  int first_column_;
  float state_[kColumns];
};

__global__ void __launch_bounds__(kThreads, 1)
    RecurrenceKernel(const Params p, const ChunkMatrices* all) {
  __shared__ StateShared shared;
  const int value_slices = CeilDiv(p.base.value_dim, kColumns);
  StateBlock(p, shared, blockIdx.x / value_slices,
             static_cast<int>(blockIdx.x % value_slices) * kColumns)
      .Run(all);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  return PlanChunks(problem, device,
                    {.kernel = RecurrenceKernel,
                     .columns = kColumns,
                     .threads = kThreads,
                     .chunk_seconds = 1e-5});
}

const bool kRegistered =
    gpu::RegisterPortableKernel("kda", "Chunks of 16 tokens in f32, for any GPU.", PlanPortable);

}  // namespace
}  // namespace kernelserve::kda
