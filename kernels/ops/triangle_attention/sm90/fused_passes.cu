// TurnKernel is bound by memory, and keeps the weights of both nodes in shared memory. EndKernel is
// the transition's kernel (see feed_forward.cuh), whose stream starts each tile with the ending
// node's weights. It is bound by the tensor cores, so its other work hides behind theirs.
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/pairformer/sm90/feed_forward.cuh"
#include "kernels/lib/sm90/copy_async.cuh"
#include "kernels/ops/triangle_attention/sm90/core.h"
#include "kernels/ops/triangle_attention/sm90/fused_passes.h"
#include "kernels/ops/triangle_attention/sm90/projections.cuh"

namespace kernelserve::triangle_attention {
namespace {

constexpr int kFusedSteps = kFusedChannels / 16;
constexpr int kFusedChunkBytes = ChunkBytes(kFusedChannels);
constexpr int kMatrixChunks = kFusedHeads * kHeadSize / kChunkWidth;
constexpr int kProjectChunks = 3 * kMatrixChunks;  // q, k and v.
constexpr int kFinishChunks = 2 * kMatrixChunks;   // The gate and the output.
constexpr int kTurnGroups = 3;

template <typename X>
using FusedRows = sm90::PairRows<X, kFusedChannels>;
using FusedNorm = sm90::NormTable<kFusedChannels>;

__device__ const std::byte* ChunkOf(const FusedSublayer& node, int chunk) {
  return static_cast<const std::byte*>(node.packed) + sizeof(WeightHeader) +
         chunk * kFusedChunkBytes;
}

// What a pass reads lies along one axis of the pairs, and what it writes along the other. So a tile
// is kLines lines by 64/kLines tokens, which gives both runs of some length. Bands of kLines lines
// follow each other without a gap.
template <int kLines>
struct Bands {
  static constexpr int kTokens = kTilePairs / kLines;

  explicit Bands(const FusedPairs& pairs)
      : n(pairs.n), per_batch(CeilDiv(pairs.n, kLines)), tokens(pairs.batches * per_batch * n) {}

  KS_HOST_DEVICE int tiles() const { return CeilDiv(static_cast<int>(tokens), kTokens); }

  // One of the two pairs that a thread has a share of. One that does not exist repeats another.
  struct Pair {
    __device__ Pair(const Bands& bands, int tile, int half) : n(bands.n) {
      // A pair is worked out anew for each use, since there are no registers to keep it in.
      asm volatile("" : "+r"(tile));
      const uint32_t held =
          threadIdx.x % sm90::kWarpgroupSize / 32 * 16 + 8 * half + sm90::LaneIndex() / 4;
      const uint32_t index = tile * kTokens + held % kTokens;
      const uint32_t band = min(index, bands.tokens - 1) / n;
      token = min(index, bands.tokens - 1) - band * n;
      batch = band / bands.per_batch;
      line = (band - batch * bands.per_batch) * kLines + held / kTokens;
      exists = index < bands.tokens && line < n;
      line = min(line, n - 1);
    }

    __device__ Pair Transposed() const {
      Pair other = *this;
      other.line = token;
      other.token = line;
      return other;
    }

    // Its place in [batch,plane,line,token], in the first plane.
    __device__ uint32_t At(int planes = 1) const { return (batch * planes * n + line) * n + token; }

    // Where a head's values start in [batch,line,head,token,32].
    __device__ uint32_t InHeads(int head) const {
      return (((batch * n + line) * kFusedHeads + head) * n + token) * kHeadSize;
    }

    uint32_t n, batch, line, token;
    bool exists;
  };

  uint32_t n, per_batch, tokens;
};

template <typename X>
__device__ X* RowAt(const void* pairs, uint32_t index) {
  return static_cast<X*>(const_cast<void*>(pairs)) + int64_t{index} * kFusedChannels;
}

// The core's result for a warpgroup's tile, in shared memory. It arrives while the tile before is
// being worked on. Each thread copies what it will read, so there is no barrier.
class Attended {
 public:
  // Once the last AddChunk of the tile before has returned.
  template <typename Pair>
  __device__ void Request(const FusedPairs& pairs, const Pair& pair, int half) {
#pragma unroll
    for (int head = 0; head < kFusedHeads; ++head) {
      const auto* values = static_cast<const BFloat16*>(pairs.buffers.attended);
      sm90::CopyAsync(Slot(head, half), values + pair.InHeads(head) + threadIdx.x % 4 * 8, 16);
    }
    sm90::CommitCopies();
  }

  // Gates a chunk of the values, projects it and adds the result to `rows`.
  template <typename X>
  __device__ void AddChunk(int chunk, FusedRows<X>& rows, const uint32_t (&normal)[kFusedSteps][4],
                           uint32_t gate_weights, uint32_t out_weights) {
    sm90::WaitCopies<0>();
#pragma unroll
    for (int within = 0; within < 2; ++within) {
      uint32_t runs[2][4];
      for (int half = 0; half < 2; ++half)
        sm90::LoadShared(runs[half], Slot(2 * chunk + within, half));
      float logits[kHeadSize / 2];
      Multiply(logits, normal, gate_weights + within * kHeadSize * sm90::kRowBytes, false,
               kChunkWidth);
      const auto sigmoid = [&](int i) { return fmaf(sm90::FastTanh(logits[i] / 2), 0.5F, 0.5F); };
      uint32_t gated[kHeadSize / 16][4];
#pragma unroll
      for (int i = 0; i < kHeadSize / 4; ++i) {
        asm("mul.bf16x2 %0, %1, %2;"
            : "=r"(gated[i / 4][i % 4])
            : "r"(runs[i % 2][i / 2]),
              "r"(gpu::Pack2<BFloat16>(sigmoid(2 * i), sigmoid(2 * i + 1))));
      }
#pragma unroll
      for (auto& fragment : gated) sm90::KeepInRegisters(fragment);
      sm90::KeepInRegisters(rows.values);
      Multiply(rows.values, gated, out_weights + within * kHeadBytes, true);
    }
  }

 private:
  static constexpr int kHeadBytes = kHeadSize * sizeof(BFloat16);

  __device__ uint32_t Slot(int head, int half) const {
    return sm90::SharedAddress(&runs_[head][half][threadIdx.x % sm90::kWarpgroupSize]);
  }

  uint4 runs_[kFusedHeads][2][sm90::kWarpgroupSize];
};

// ---- From the starting node to the ending node ----

// Lines are the ending node's rows, which are the columns of x.
struct TurnArgs {
  FusedPairs pairs;
  Bands<8> bands;
  FusedSublayer starting, ending;
};

struct TurnShared {
  alignas(1024) std::byte finish[kFinishChunks][kFusedChunkBytes];
  WeightHeader header;
  std::byte project[kProjectChunks][kFusedChunkBytes];
  Attended attended[kTurnGroups];
  FusedNorm starting_norm, ending_norm;
  sm90::Barrier loaded;
};

// Starts a tile's loads. Past the last tile, they repeat some of its pairs.
template <typename X>
__device__ auto FetchTile(const TurnArgs& args, Attended& attended, int tile) {
  const X* rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto pair = Bands<8>::Pair(args.bands, tile, half).Transposed();
    attended.Request(args.pairs, pair, half);
    rows[half] = RowAt<X>(args.pairs.x, pair.At());
  }
  return FusedRows<X>::Fetch(rows);
}

// Takes the tile that `fetched` and `attended` hold, and leaves the next in them.
template <typename X>
__device__ void TurnTile(const TurnArgs& args, TurnShared& shared, Attended& attended,
                         typename FusedRows<X>::Bits& fetched, int tile, int next) {
  const Intermediates& buffers = args.pairs.buffers;
  FusedRows<X> rows;
  rows.Decode(fetched);
  uint32_t normal[kFusedSteps][4];
  Normalize(normal, rows, shared.starting_norm, args.pairs.eps);
  shared.loaded.Wait(0);
#pragma unroll
  for (int chunk = 0; chunk < kMatrixChunks; ++chunk) {
    attended.AddChunk(chunk, rows, normal, sm90::SharedAddress(shared.finish[chunk]),
                      sm90::SharedAddress(shared.finish[kMatrixChunks + chunk]));
  }
  const Bands<8>::Pair pairs[] = {{args.bands, tile, 0}, {args.bands, tile, 1}};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (pairs[half].exists)
      rows.Store(half, RowAt<X>(args.pairs.out, pairs[half].Transposed().At()));
  }

  Normalize(normal, rows, shared.ending_norm, args.pairs.eps);
  // Loads that came after the stores below would queue behind them.
  fetched = FetchTile<X>(args, attended, next);
  const uint32_t plane = args.bands.n * args.bands.n;
#pragma unroll 1
  for (int chunk = 0; chunk < kProjectChunks; ++chunk) {
    BFloat16* tensor =
        RowAt<BFloat16>(buffers.projected, chunk / kMatrixChunks * args.pairs.batches * plane);
    ProjectChunk(normal, sm90::SharedAddress(shared.project[chunk]),
                 [&](int half, int group, uint4 run) {
                   BFloat16* head = tensor + pairs[half].InHeads(chunk % kMatrixChunks * 2 + group);
                   if (pairs[half].exists) reinterpret_cast<uint4*>(head)[threadIdx.x % 4] = run;
                 });
  }
  ProjectHeads<kMaxHeads>(normal, shared.header.bias_weight, [&](int half, int head, float bias) {
    if (pairs[half].exists && head < kFusedHeads) {
      buffers.bias[pairs[half].At(kFusedHeads) + head * plane] = bias;
    }
  });
}

template <typename X>
__global__ void __launch_bounds__(kTurnGroups* sm90::kWarpgroupSize, 1)
    TurnKernel(const __grid_constant__ TurnArgs args) {
  auto& shared = sm90::DynamicShared<TurnShared>();
  gpu::PdlBegin();
  if (threadIdx.x == sm90::kWarpgroupSize) {
    constexpr int kEndingBytes = sizeof(shared.header) + sizeof(shared.project);
    shared.loaded.Init(1);
    sm90::FenceBarrierInit();
    shared.loaded.ArriveExpecting(sizeof(shared.finish) + kEndingBytes);
    sm90::BulkLoad(sm90::SharedAddress(shared.finish), ChunkOf(args.starting, kProjectChunks),
                   sizeof(shared.finish), shared.loaded);
    sm90::BulkLoad(sm90::SharedAddress(&shared.header), args.ending.packed, kEndingBytes,
                   shared.loaded);
  }
  const int group = sm90::WarpgroupIndex();
  int tile = group * gridDim.x + blockIdx.x;
  auto fetched = FetchTile<X>(args, shared.attended[group], tile);
  constexpr int kVector = FusedRows<X>::kVector;
  shared.starting_norm.Fill(args.starting.norm_weight, args.starting.norm_bias, kVector);
  shared.ending_norm.Fill(args.ending.norm_weight, args.ending.norm_bias, kVector, 1);
  __syncthreads();
  const int stride = kTurnGroups * gridDim.x;
  for (; tile < args.bands.tiles(); tile += stride) {
    TurnTile<X>(args, shared, shared.attended[group], fetched, tile, tile + stride);
  }
  // A block must outlive the copies into its shared memory.
  sm90::WaitCopies<0>();
  shared.loaded.Wait(0);
}

// ---- From the ending node to the block's end ----

// Lines are the rows of x.
struct EndArgs {
  FusedPairs pairs;
  Bands<4> bands;
  BlockEnd end;
  pairformer::Rounds rounds;
};

using EndRing = pairformer::ChunkRing<kFusedChannels, 168>;

struct EndShared {
  alignas(1024) BFloat16 bias_weight[kMaxBiasHeads * kFusedChannels];
  EndRing ring;
  Attended attended[EndRing::kGroups];
  FusedNorm ending_norm, transition_norm, bias_norm;
};

template <typename X>
class EndConsumer {
  using Pair = Bands<4>::Pair;

 public:
  __device__ EndConsumer(const EndArgs& args, EndShared& shared,
                         pairformer::ChunkReader<EndRing>& weights, int group)
      : args_(args), shared_(shared), weights_(weights), attended_(shared.attended[group]) {}

  __device__ void Run() {
    Prefetch(weights_.first_tile());
    weights_.ForEachTile([&](int tile, int next) {
      AddAttention(tile);
      AddTransition(tile, next);
      Store(tile);
    });
  }

 private:
  __device__ Pair Locate(int tile, int half) const { return {args_.bands, tile, half}; }

  // x comes as far as L2.
  __device__ void Prefetch(int tile) {
    if (tile >= args_.rounds.tiles) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Pair pair = Locate(tile, half);
      attended_.Request(args_.pairs, pair.Transposed(), half);
      // A warp's pairs are neighbours, but where a band ends.
      if (half == 0 && sm90::LaneIndex() == 0) {
        const uint32_t count = min(Bands<4>::kTokens, pair.n - pair.token);
        sm90::BulkPrefetch(RowAt<X>(args_.pairs.x, pair.At()), count * kFusedChannels * sizeof(X));
      }
    }
  }

  __device__ void AddAttention(int tile) {
    rows_.Load({RowAt<X>(args_.pairs.x, Locate(tile, 0).At()),
                RowAt<X>(args_.pairs.x, Locate(tile, 1).At())});
    Normalize(normal_.fragments, rows_, shared_.ending_norm, args_.pairs.eps);
    weights_.AwaitTurn();
#pragma unroll
    for (int chunk = 0; chunk < kMatrixChunks; ++chunk) {
      attended_.AddChunk(chunk, rows_, normal_.fragments, weights_.Await(), weights_.Await(1));
      weights_.Release();
      weights_.Release();
    }
  }

  __device__ void AddTransition(int tile, int next) {
    const TensorRef mask = args_.end.mask;
    float factor[2] = {1, 1};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (mask.data != nullptr) {
        factor[half] = gpu::LoadFloat(mask.data, mask.dtype, Locate(tile, half).At());
      }
    }
    Prefetch(next);
    Normalize(normal_.fragments, rows_, shared_.transition_norm, args_.pairs.eps);
    sm90::KeepInRegisters(rows_.values);
#pragma unroll 1
    for (int stage = kFinishChunks; stage < args_.rounds.stages; ++stage) {
      AddChunk(rows_.values, normal_, factor, weights_.Await());
      weights_.Release();
    }
  }

  __device__ void Store(int tile) {
    const Pair pairs[] = {Locate(tile, 0), Locate(tile, 1)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (pairs[half].exists) rows_.Store(half, RowAt<X>(args_.pairs.out, pairs[half].At()));
    }
    auto* biases = static_cast<BFloat16*>(args_.end.bias);
    if (biases == nullptr) return;
    Normalize(normal_.fragments, rows_, shared_.bias_norm, args_.pairs.eps);
    const int heads = args_.end.bias_heads;
    const uint32_t plane = args_.bands.n * args_.bands.n;
    ProjectHeads<kMaxBiasHeads>(
        normal_.fragments, shared_.bias_weight, [&](int half, int head, float bias) {
          if (pairs[half].exists && head < heads) {
            biases[pairs[half].At(heads) + head * plane] = gpu::FromFloat<BFloat16>(bias);
          }
        });
  }

  const EndArgs& args_;
  const EndShared& shared_;
  pairformer::ChunkReader<EndRing>& weights_;
  Attended& attended_;
  FusedRows<X> rows_;
  pairformer::LeftFactor<kFusedChannels> normal_;
};

template <typename X>
__global__ void __launch_bounds__(pairformer::Threads(kFusedChannels), 1)
    EndKernel(const __grid_constant__ EndArgs args) {
  constexpr int kVector = FusedRows<X>::kVector;
  auto& shared = sm90::DynamicShared<EndShared>();
  const BlockEnd& end = args.end;
  if (threadIdx.x == 0) shared.ring.Init();
  sm90::PdlWait();
  shared.ending_norm.Fill(end.ending.norm_weight, end.ending.norm_bias, kVector);
  shared.transition_norm.Fill(end.transition.norm_weight, end.transition.norm_bias, kVector, 1);
  if (end.bias != nullptr) {
    shared.bias_norm.Fill(end.bias_norm_weight, end.bias_norm_bias, kVector, 2);
    // The first warps are busy with the norms.
    const int first = (blockDim.x - 1 - threadIdx.x) * gpu::kPack;
    if (const int head = first / kFusedChannels; head < kMaxBiasHeads) {
      const gpu::Pack pack = gpu::LoadPack(end.bias_weight.data, end.bias_weight.dtype, first,
                                           head < end.bias_heads ? gpu::kPack : 0);
#pragma unroll
      for (int i = 0; i < gpu::kPack; ++i) {
        StoreWeight(shared.bias_weight, kMaxBiasHeads, head,
                    sm90::ColumnOf(first % kFusedChannels + i, kVector), pack.values[i]);
      }
    }
    sm90::FenceSharedForAsync();
  }
  __syncthreads();
  RunRoles(
      shared.ring, args.rounds,
      [&](auto& at) {
        // Each chunk of the gate is followed by that of the output.
        for (int i = 0; i < kFinishChunks; ++i) {
          const int chunk = kProjectChunks + i % 2 * kMatrixChunks + i / 2;
          shared.ring.Feed(at, ChunkOf(end.ending, chunk), 1, kFusedChunkBytes);
        }
        shared.ring.Feed(at, static_cast<const std::byte*>(end.transition.packed),
                         args.rounds.stages - kFinishChunks);
      },
      [&](auto& weights, int group) { EndConsumer<X>(args, shared, weights, group).Run(); });
}

}  // namespace

Status TurnNodes(Stream* stream, int processors, const FusedPairs& pairs,
                 const FusedSublayer& starting, const FusedSublayer& ending) {
  const Bands<8> bands(pairs);
  return gpu::Launch(pairs.dtype == DType::kF32 ? TurnKernel<float> : TurnKernel<BFloat16>,
                     {.blocks = std::min(processors, bands.tiles()),
                      .threads = kTurnGroups * sm90::kWarpgroupSize,
                      .shared_bytes = sizeof(TurnShared),
                      .pdl = true},
                     stream, {pairs, bands, starting, ending});
}

Status EndBlock(Stream* stream, int processors, const FusedPairs& pairs, const BlockEnd& end) {
  static_assert(sizeof(EndShared) <= sm90::kMaxSharedBytes);
  const Bands<4> bands(pairs);
  const pairformer::Rounds rounds(bands.tiles(), processors, kFusedChannels,
                                  kFinishChunks + CeilDiv(end.inner, pairformer::kChunk),
                                  kFinishChunks);
  return gpu::Launch(pairs.dtype == DType::kF32 ? EndKernel<float> : EndKernel<BFloat16>,
                     {.blocks = rounds.blocks,
                      .threads = pairformer::Threads(kFusedChannels),
                      .shared_bytes = sizeof(EndShared),
                      .pdl = true},
                     stream, {pairs, bands, end, rounds});
}

}  // namespace kernelserve::triangle_attention
