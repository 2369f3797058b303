// transition in one kernel, which reads and writes x once.
//
// A block has one producer thread, which streams the weights, and two or three consumer warpgroups.
// Each takes its own tiles of 64 rows from the load to the store, and does one thing at a time. The
// tensor cores stay busy because the warpgroups are some chunks apart: while one gates, loads or
// stores, the others multiply.
#include <algorithm>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/sm90/pair_rows.cuh"
#include "kernels/ops/transition/op.h"
#include "kernels/ops/transition/sm90/feed_forward.cuh"

namespace kernelserve::transition {
namespace {

constexpr int kTileRows = 64;
// A warpgroup takes about as long to store a tile and load the next as the others take for this
// many chunks.
constexpr int kLag = 3;

KS_HOST_DEVICE constexpr int Groups(int channels) { return channels == 256 ? 2 : 3; }
constexpr int Threads(int channels) { return (Groups(channels) + 1) * sm90::kWarpgroupSize; }

struct Weights {
  TensorRef gate;
  TensorRef up;
  TensorRef down;
  int channels;
  int inner;
  int vector;
};

// Writes the chunks that feed_forward.cuh describes. Past the inner width they hold zeros.
__global__ void PackChunks(const Weights w, std::byte* packed) {
  const int64_t elements = int64_t{RoundUp(w.inner, kChunk)} * 3 * w.channels;
  for (int64_t i = gpu::GlobalThread(); i < elements; i += gpu::GridThreads()) {
    const int channel = i % w.channels;
    const int matrix = i / w.channels % 3;
    const int64_t unit = i / w.channels / 3;
    const int column = sm90::ColumnOf(channel, w.vector);
    const bool narrows = matrix == 2;
    const TensorRef from = narrows ? w.down : matrix == 1 ? w.up : w.gate;
    const int64_t at = narrows ? int64_t{channel} * w.inner + unit : unit * w.channels + channel;
    const float value = unit < w.inner ? gpu::LoadFloat(from.data, from.dtype, at) : 0;
    const int tile = narrows ? NarrowOffset(w.channels) + column / 64 * kNarrowTileBytes
                             : column / 64 * kWidenTileBytes;
    const int row = unit % kChunk + (matrix == 1 ? kChunk : 0);
    gpu::StoreFloat(packed + unit / kChunk * ChunkBytes(w.channels) + tile +
                        sm90::SwizzledOffset(row, column % 64 / 8),
                    DType::kBF16, column % 8, matrix == 0 ? value / 2 : value);
  }
}

struct Arguments {
  const void* x;
  void* out;
  TensorRef mask;
  TensorRef norm_weight;
  TensorRef norm_bias;
  const std::byte* packed;
  int rows;
  int chunks;
  int rounds;
  int lag;  // A warpgroup starts once the one before it has done this many chunks; 0 for at once.
  bool residual;
  float eps;
};

template <int kChannels>
struct Shared {
  alignas(
      1024) std::byte left[std::max(Groups(kChannels) * LeftFactor<kChannels>::kSharedBytes, 1)];
  ChunkRing<kChannels> ring;
  sm90::NormTable<kChannels> norm;
};

template <typename T, int kChannels>
__device__ inline void Consume(const Arguments& args, Shared<kChannels>& shared, int group) {
  constexpr int kGroups = Groups(kChannels);
  const T* const x = static_cast<const T*>(args.x);
  // Tiles go round the blocks first, so that a last, partial round is spread over all of them.
  const auto first_row = [&](int round) -> int {
    return ((round * kGroups + group) * gridDim.x + blockIdx.x) * kTileRows;
  };
  const auto held = [&](int round, int half) -> int {
    return first_row(round) + threadIdx.x % sm90::kWarpgroupSize / sm90::kWarpSize * 16 +
           sm90::LaneIndex() / 4 + 8 * half;
  };
  typename ChunkRing<kChannels>::Cursor at;
  for (int round = 0; round < args.rounds; ++round) {
    if (round + 1 == args.rounds) sm90::PdlLaunchDependents();
    if (first_row(round) >= args.rows) {
      shared.ring.Skip(at, args.chunks);
      continue;
    }
    const T* from[2];
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(held(round, half), args.rows - 1);
      from[half] = x + int64_t{row} * kChannels;
      factor[half] =
          args.mask.data != nullptr ? gpu::LoadFloat(args.mask.data, args.mask.dtype, row) : 1;
    }
    sm90::PairRows<T, kChannels> rows;
    rows.Load(from);
    if (const int next = first_row(round + 1);
        next < args.rows && threadIdx.x % sm90::kWarpgroupSize == 0) {
      sm90::BulkPrefetch(x + int64_t{next} * kChannels,
                         min(kTileRows, args.rows - next) * kChannels * sizeof(T));
    }
    LeftFactor<kChannels> normal;
    normal.tile = sm90::SharedAddress(shared.left) + group * normal.kSharedBytes;
    rows.Normalize(normal.fragments, rows.Measure(args.eps), shared.norm);
    normal.Settle(kGroups + group);
    if (!args.residual) {
      // As plain assignments these become selects, which need a second set of registers.
#pragma unroll
      for (float& value : rows.values) asm volatile("mov.f32 %0, 0f00000000;" : "=f"(value));
    }

    const int lag = round == 0 ? args.lag : 0;
    if (lag > 0 && group > 0) sm90::NamedSync(group, 2 * sm90::kWarpgroupSize);
    const int signal_at = group + 1 < kGroups ? lag : 0;
    sm90::KeepInRegisters(rows.values);
#pragma unroll 1
    for (int chunk = 1; chunk <= args.chunks; ++chunk, at.Advance()) {
      shared.ring.barriers.WaitFull(at);
      AddChunk(rows.values, normal, factor, sm90::SharedAddress(shared.ring.stages[at.stage]));
      shared.ring.Release(at);
      if (chunk == signal_at) sm90::NamedArrive(group + 1, 2 * sm90::kWarpgroupSize);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = held(round, half);
      if (row < args.rows) rows.Store(half, static_cast<T*>(args.out) + int64_t{row} * kChannels);
    }
  }
}

template <typename T, int kChannels>
__global__ void __launch_bounds__(Threads(kChannels), 1) Transition(const Arguments args) {
  constexpr int kGroups = Groups(kChannels);
  auto& shared = sm90::DynamicShared<Shared<kChannels>>();
  if (threadIdx.x == 0) shared.ring.barriers.Init(4 * kGroups);
  sm90::FenceBarrierInit();
  sm90::PdlWait();
  shared.norm.Fill(args.norm_weight, args.norm_bias, sm90::PairRows<T, kChannels>::kVector);
  __syncthreads();
  const int group = sm90::WarpgroupIndex();
  if (group == kGroups) {
    sm90::ShrinkRegisters<24>();
    if (threadIdx.x % sm90::kWarpgroupSize == 0) {
      shared.ring.Feed(args.packed, args.chunks, args.rounds);
    }
  } else {
    sm90::GrowRegisters<kGroups == 2 ? 240 : 160>();
    Consume<T, kChannels>(args, shared, group);
  }
}

Result<Plan> PlanTransition(const Problem& problem, const DeviceInfo& device, const PlanOptions&) {
  const Params p = ParamsOf(problem);
  if (p.product != DType::kBF16) return Decline("it multiplies in bf16");
  if (p.rows > 1 << 30 || p.inner > 1 << 20) {
    return Decline("it takes at most 2^30 rows, and an inner width of at most 2^20");
  }
  return sm90::PlanForRows(p.dtype, p.channels, [&]<typename T, int kChannels>() {
    static_assert(sizeof(Shared<kChannels>) <= sm90::kMaxSharedBytes);
    const int tiles = static_cast<int>(CeilDiv(p.rows, kTileRows));
    const int blocks = std::min(device.processors, tiles);
    const int chunks = static_cast<int>(CeilDiv(p.inner, kChunk));
    const int rounds = CeilDiv(tiles, blocks * Groups(kChannels));
    // The ring must hold the chunks between the first warpgroup and the last.
    const int most_lag = (ChunkRing<kChannels>::kStages - 2) / (Groups(kChannels) - 1);
    const int lag = rounds > 1 ? std::min({kLag, most_lag, chunks}) : 0;
    const gpu::Grid grid = {blocks, Threads(kChannels), sizeof(Shared<kChannels>), 1, true};
    const Operands operands(problem);
    const auto launch = [=](const LaunchArgs& args) {
      return gpu::Launch(Transition<T, kChannels>, grid, args.stream,
                         {args.inputs[kX], args.outputs[0], operands.input(args, kMask),
                          operands.input(args, kNormWeight), operands.input(args, kNormBias),
                          static_cast<const std::byte*>(args.packed), static_cast<int>(p.rows),
                          chunks, rounds, lag, p.residual, p.eps});
    };
    const int64_t bytes = int64_t{chunks} * ChunkBytes(kChannels);
    const auto pack = [=](const LaunchArgs& args) {
      return gpu::Launch(PackChunks, gpu::StridingGrid(bytes / 2), args.stream,
                         {operands.input(args, kGateWeight), operands.input(args, kUpWeight),
                          operands.input(args, kDownWeight), kChannels, static_cast<int>(p.inner),
                          sm90::PairRows<T, kChannels>::kVector},
                         static_cast<std::byte*>(args.packed));
    };
    return Plan{

        .estimated_seconds = EstimateSeconds(problem.cost, device, 4),
        .launch = launch,
        .packing = Packing{
            {kGateWeight, kUpWeight, kDownWeight}, std::string(DTypeName(p.dtype)), bytes, pack}};
  });
}

const bool kKernelRegistered = gpu::RegisterSm90Kernel(
    "transition", "One kernel, which streams the inner width in chunks.", PlanTransition);

}  // namespace
}  // namespace kernelserve::transition
