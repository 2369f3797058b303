// transition in one kernel, which reads and writes x once. feed_forward.cuh has its roles.
#include <algorithm>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/pairformer/sm90/feed_forward.cuh"
#include "kernels/lib/sm90/pair_rows.cuh"
#include "kernels/ops/transition/op.h"

namespace kernelserve::transition {
namespace {

using pairformer::ChunkRing;
using pairformer::Groups;
using pairformer::kTileRows;
using pairformer::LeftFactor;

struct Arguments {
  const void* x;
  void* out;
  TensorRef mask;
  TensorRef norm_weight;
  TensorRef norm_bias;
  const std::byte* packed;
  int rows;
  pairformer::Rounds rounds;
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
__device__ inline void Consume(const Arguments& args, Shared<kChannels>& shared,
                               pairformer::ChunkReader<ChunkRing<kChannels>>& weights, int group) {
  const T* const x = static_cast<const T*>(args.x);
  weights.ForEachTile([&](int tile, int next) {
    const auto held = [&](int half) -> int {
      return tile * kTileRows + threadIdx.x % sm90::kWarpgroupSize / sm90::kWarpSize * 16 +
             sm90::LaneIndex() / 4 + 8 * half;
    };
    const T* from[2];
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(held(half), args.rows - 1);
      from[half] = x + int64_t{row} * kChannels;
      factor[half] =
          args.mask.data != nullptr ? gpu::LoadFloat(args.mask.data, args.mask.dtype, row) : 1;
    }
    sm90::PairRows<T, kChannels> rows;
    rows.Load(from);
    if (next < args.rounds.tiles && threadIdx.x % sm90::kWarpgroupSize == 0) {
      sm90::BulkPrefetch(x + int64_t{next} * kTileRows * kChannels,
                         min(kTileRows, args.rows - next * kTileRows) * kChannels * sizeof(T));
    }
    LeftFactor<kChannels> normal;
    normal.tile = sm90::SharedAddress(shared.left) + group * normal.kSharedBytes;
    rows.Normalize(normal.fragments, rows.Measure(args.eps), shared.norm);
    normal.Settle(Groups(kChannels) + group);
    if (!args.residual) {
      // As plain assignments these become selects, which need a second set of registers.
#pragma unroll
      for (float& value : rows.values) asm volatile("mov.f32 %0, 0f00000000;" : "=f"(value));
    }

    weights.AwaitTurn();
    sm90::KeepInRegisters(rows.values);
#pragma unroll 1
    for (int chunk = 0; chunk < args.rounds.stages; ++chunk) {
      AddChunk(rows.values, normal, factor, weights.Await());
      weights.Release();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = held(half);
      if (row < args.rows) rows.Store(half, static_cast<T*>(args.out) + int64_t{row} * kChannels);
    }
  });
}

template <typename T, int kChannels>
__global__ void __launch_bounds__(pairformer::Threads(kChannels), 1)
    Transition(const __grid_constant__ Arguments args) {
  auto& shared = sm90::DynamicShared<Shared<kChannels>>();
  if (threadIdx.x == 0) shared.ring.Init();
  sm90::PdlWait();
  shared.norm.Fill(args.norm_weight, args.norm_bias, sm90::PairRows<T, kChannels>::kVector);
  __syncthreads();
  RunRoles(
      shared.ring, args.rounds,
      [&](auto& at) { shared.ring.Feed(at, args.packed, args.rounds.stages); },
      [&](auto& weights, int group) { Consume<T, kChannels>(args, shared, weights, group); });
}

Result<Plan> PlanTransition(const Problem& problem, const DeviceInfo& device, const PlanOptions&) {
  const Params p = ParamsOf(problem);
  if (p.product != DType::kBF16) return Decline("it multiplies in bf16");
  if (p.rows > 1 << 30 || p.inner > 1 << 20) {
    return Decline("it takes at most 2^30 rows, and an inner width of at most 2^20");
  }
  return sm90::PlanForRows(p.dtype, p.channels, [&]<typename T, int kChannels>() {
    static_assert(sizeof(Shared<kChannels>) <= sm90::kMaxSharedBytes);
    // The ring must hold the chunks between the first warpgroup and the last.
    const int lag = std::min(3, (ChunkRing<kChannels>::kStages - 2) / (Groups(kChannels) - 1));
    const pairformer::Rounds rounds(CeilDiv(p.rows, kTileRows), device.processors, kChannels,
                                    static_cast<int>(CeilDiv(p.inner, pairformer::kChunk)), lag);
    const gpu::Grid grid = {rounds.blocks, pairformer::Threads(kChannels),
                            sizeof(Shared<kChannels>), 1, true};
    const auto launch = [=, operands = Operands(problem)](const LaunchArgs& args) {
      return gpu::Launch(Transition<T, kChannels>, grid, args.stream,
                         {args.inputs[kX], args.outputs[0], operands.input(args, kMask),
                          operands.input(args, kNormWeight), operands.input(args, kNormBias),
                          static_cast<const std::byte*>(args.packed), static_cast<int>(p.rows),
                          rounds, p.residual, p.eps});
    };
    return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 4),
                .launch = launch,
                .packing = pairformer::PackFeedForward(problem, kGateWeight)};
  });
}

const bool kKernelRegistered = gpu::RegisterSm90Kernel(
    "transition", "One kernel, which streams the inner width in chunks.", PlanTransition);

}  // namespace
}  // namespace kernelserve::transition
