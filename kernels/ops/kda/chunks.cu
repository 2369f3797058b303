// Finds every chunk's matrices, and then launches the kernel that carries the states.
#include <algorithm>
#include <type_traits>

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/kda/chunks.cuh"

namespace kernelserve::kda {
namespace {

// A team of lanes finds a band of the columns of A and B, and each lane takes a quad of channels.
constexpr int kTeamLanes = 32;
constexpr int kBandColumns = 4;
constexpr int kTeams = kChunk / kBandColumns;
constexpr int kMatrixThreads = kTeams * kTeamLanes;
constexpr int kSlabChannels = kTeamLanes * Quad::kSize;

struct MatrixShared {
  Quad q[kChunk][kTeamLanes];
  Quad k[kChunk][kTeamLanes];
  Quad decay[kChunk][kTeamLanes];
  float sums[2][kChunk][kChunk];  // A and B.
  float beta[kChunk];
};

__device__ void StoreQuads(Quad* to, const gpu::Pack& pack) {
  const float (&v)[gpu::kPack] = pack.values;
  to[0] = {{v[0], v[1], v[2], v[3]}};
  to[1] = {{v[4], v[5], v[6], v[7]}};
}

// The channels from `first_channel` on, of `tokens` tokens from element `start` on. A token past
// the end neither decays the state nor adds to it.
__device__ void LoadSlab(const Params& p, int64_t start, int64_t tokens, int first_channel,
                         MatrixShared& shared) {
  constexpr int kRowPacks = kSlabChannels / gpu::kPack;
  constexpr int kTurnRows = kMatrixThreads / kRowPacks;
  const attention::Params& base = p.base;
  const int pack = static_cast<int>(threadIdx.x) % kRowPacks;
  const int channel = first_channel + pack * gpu::kPack;
#pragma unroll 1
  for (int t = static_cast<int>(threadIdx.x) / kRowPacks; t < kChunk; t += kTurnRows) {
    const int64_t at = start + t * base.q_strides.token + channel;
    const int count = t < tokens ? gpu::PackCount(base.head_dim - channel) : 0;
    const gpu::PackBits q = gpu::FetchPack(base.q, base.dtype, at, count);
    const gpu::PackBits k = gpu::FetchPack(base.k, base.dtype, at, count);
    gpu::Pack decay = gpu::LoadPack(p.g, p.g_dtype, at, count);
#pragma unroll
    for (float& value : decay.values) value = expf(value);
    StoreQuads(&shared.q[t][2 * pack], gpu::DecodePack(q, base.dtype));
    StoreQuads(&shared.k[t][2 * pack], gpu::DecodePack(k, base.dtype));
    StoreQuads(&shared.decay[t][2 * pack], decay);
  }
}

// Lane l gets the team's sum of values[l / 4]. Each exchange halves the values that a lane keeps.
__device__ float ScatteredSum(float (&values)[2 * kBandColumns]) {
#pragma unroll
  for (int kept = kBandColumns; kept > 0; kept /= 2) {
    const bool upper = (threadIdx.x & (4 * kept)) != 0;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float sent = upper ? values[i] : values[i + kept];
      values[i] =
          (upper ? values[i + kept] : values[i]) + gpu::ShuffleXor<kTeamLanes>(sent, 4 * kept);
    }
  }
  return gpu::LaneSum<4>(values[0]);
}

// Adds the slab's share to the columns from `first` on, a row at a time.
__device__ void AddBand(int first, MatrixShared& shared) {
  const int lane = static_cast<int>(threadIdx.x) % kTeamLanes;
  Quad decayed[kBandColumns] = {};  // k[s]·d(s,t).
  const auto add_row = [&](int t, int starting_column) {
    const Quad q = shared.q[t][lane];
    const Quad k = shared.k[t][lane];
    const Quad decay = shared.decay[t][lane];
    float sums[2 * kBandColumns] = {};
#pragma unroll
    for (int s = 0; s < kBandColumns; ++s) {
      if (s > starting_column) break;
#pragma unroll
      for (int c = 0; c < Quad::kSize; ++c) {
        float& value = decayed[s].values[c];
        value = s == starting_column ? k.values[c] : value * decay.values[c];
        sums[s] += k.values[c] * value;
        sums[kBandColumns + s] += q.values[c] * value;
      }
    }
    const float sum = ScatteredSum(sums);
    if (lane % 4 == 0) shared.sums[lane / 16][t][first + lane / 4 % kBandColumns] += sum;
  };
#pragma unroll
  for (int s = 0; s < kBandColumns; ++s) add_row(first + s, s);
#pragma unroll 2
  for (int t = first + kBandColumns; t < kChunk; ++t) add_row(t, kBandColumns);
}

// Forward substitution.
__device__ void SolveColumn(const MatrixShared& shared, int s, ChunkMatrices& matrices) {
  float column[kChunk];
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    float rest = t == s ? 1 : 0;
#pragma unroll
    for (int r = 0; r < t; ++r) rest -= shared.sums[0][t][r] * column[r];
    matrices.solve[t][s] = column[t] = shared.beta[t] * rest;
  }
}

// A block for each chunk and head.
template <typename Matrices>
__global__ void __launch_bounds__(kMatrixThreads) MatricesKernel(const Params p, Matrices* all) {
  __shared__ MatrixShared shared;
  const auto heads = static_cast<unsigned>(p.base.q_heads);
  const int64_t head = blockIdx.x % heads;
  const auto chunk = Chunks().Locate(p.base, blockIdx.x / heads);
  const Sequence sequence = ResolveSequence(p.base, chunk.sequence);
  const int64_t tokens = sequence.queries - chunk.first_row;
  if (tokens <= 0) return;
  const int thread = static_cast<int>(threadIdx.x);
  reinterpret_cast<Quad*>(shared.sums)[thread] = {};
  static_assert(sizeof(shared.sums) == kMatrixThreads * sizeof(Quad));
  float beta = 0;
  if (thread < kChunk && thread < tokens) {
    beta = gpu::LoadFloat(p.beta, p.beta_dtype,
                          p.BetaOffset(sequence, chunk.first_row + thread, head));
  }
  // Bands differ in length, so each of a multiprocessor's schedulers should get some of each.
  const auto band = static_cast<int>((threadIdx.x / kTeamLanes + blockIdx.x) % kTeams);
  const int64_t start = sequence.QueryOffset(p.base.q_strides, chunk.first_row, head);
  for (int channel = 0; channel < p.base.head_dim; channel += kSlabChannels) {
    if (channel > 0) __syncthreads();
    LoadSlab(p, start, tokens, channel, shared);
    __syncthreads();
    AddBand(band * kBandColumns, shared);
  }
  if (thread < kChunk) shared.beta[thread] = beta;
  __syncthreads();

  Matrices& matrices = all[blockIdx.x];
  if constexpr (std::is_same_v<Matrices, ChunkMatrices>) {
    if (thread < kChunk) SolveColumn(shared, thread, matrices);
  } else if (thread < kMatrixThreads / 2) {
    reinterpret_cast<Quad*>(matrices.keys)[thread] =
        reinterpret_cast<Quad*>(shared.sums[0])[thread];
  }
  if (const int quad = thread - kMatrixThreads / 2; quad >= 0) {
    reinterpret_cast<Quad*>(matrices.read)[quad] = reinterpret_cast<Quad*>(shared.sums[1])[quad];
  }
}

}  // namespace

Status LaunchChunkProducts(const Params& p, ChunkProducts* all, Stream* stream) {
  const gpu::Grid grid = {Chunks().Count(p.base) * p.base.q_heads, kMatrixThreads};
  return gpu::Launch(MatricesKernel<ChunkProducts>, grid, stream, p, all);
}

Plan PlanChunks(const Problem& problem, const DeviceInfo& device,
                const RecurrenceLaunch& recurrence) {
  const Binder binder(problem);
  const attention::Params& base = binder.params().base;
  const int64_t value_slices = CeilDiv(base.value_dim, recurrence.columns);
  const int64_t chunks = value_slices == 0 ? 0 : Chunks().Count(base) * base.q_heads;
  const gpu::Grid grid = {value_slices * base.batch * base.q_heads, recurrence.threads,
                          recurrence.shared_bytes};
  // A sequence's chunks come one after another.
  const int64_t steps = std::max((chunks * (value_slices + 1) + grid.blocks) / device.processors,
                                 std::min(chunks, CeilDiv(base.max_queries, kChunk)));
  return {
      .workspace_bytes = chunks * int64_t{sizeof(ChunkMatrices)},
      .estimated_seconds = EstimateSeconds(problem.cost, device, 1) +
                           recurrence.chunk_seconds * static_cast<double>(steps),
      .launch = [=](const LaunchArgs& args) -> Status {
        const Params p = binder.Bind(args);
        auto* const matrices = args.workspace_at<ChunkMatrices>(0);
        KS_RETURN_IF_ERROR(LaunchCheckAndPad(p.base, {.out = p.base.out}, args.stream));
        KS_RETURN_IF_ERROR(gpu::Launch(MatricesKernel<ChunkMatrices>, {chunks, kMatrixThreads},
                                       args.stream, p, matrices));
        return gpu::Launch(recurrence.kernel, grid, args.stream, p, matrices);
      },
  };
}

}  // namespace kernelserve::kda
