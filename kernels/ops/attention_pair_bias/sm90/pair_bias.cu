// pair_bias in one pass over z. Each warp normalises 16 pairs in its registers, and multiplies them
// by eight heads at a time. Memory bounds it, so it needs no pipeline beyond having many warps.
#include <algorithm>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/sm90/pair_rows.cuh"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/ops/attention_pair_bias/op.h"

namespace kernelserve::attention_pair_bias {
namespace {

constexpr int kThreads = 256;
constexpr int kTilePairs = 16;
constexpr int kTileHeads = 8;
constexpr int kMostHeads = 64;

constexpr int BlocksPerProcessor(int channels) { return channels == 64 ? 3 : 256 / channels; }

struct BiasArguments {
  const void* z;
  TensorRef norm_weight;
  TensorRef norm_bias;
  TensorRef weight;
  TensorRef out;
  uint32_t pairs;  // Of the whole batch.
  uint32_t n;
  int heads;
  bool transposed;
  float eps;
};

template <int kChannels>
struct BiasShared {
  sm90::NormTable<kChannels> norm;
  // The B fragments of two steps, for each lane. Only the tiles of heads that exist have memory.
  uint4 weights[kMostHeads / kTileHeads][kChannels / 32][sm90::kWarpSize];

  __device__ void FillWeights(const BiasArguments& args, int vector) {
    auto* const words = reinterpret_cast<uint32_t*>(weights);
    const int count = RoundUp(args.heads, kTileHeads) * kChannels / 2;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const int lane = i / 4 % sm90::kWarpSize;
      const int head = min(i / (4 * kChannels) * kTileHeads + lane / 4, args.heads - 1);
      const int column = i % (4 * kChannels) / 128 * 32 + i % 4 * 8 + lane % 4 * 2;
      const int at = head * kChannels + sm90::RowChannel(column, vector);
      words[i] =
          gpu::Pack2<gpu::BFloat16>(gpu::LoadFloat(args.weight.data, args.weight.dtype, at),
                                    gpu::LoadFloat(args.weight.data, args.weight.dtype, at + 1));
    }
  }
};

template <typename T, int kChannels>
__global__ void __launch_bounds__(kThreads, BlocksPerProcessor(kChannels))
    ProjectBias(const BiasArguments args) {
  using Rows = sm90::PairRows<T, kChannels>;
  auto& shared = sm90::DynamicShared<BiasShared<kChannels>>();
  sm90::PdlWait();
  shared.norm.Fill(args.norm_weight, args.norm_bias, Rows::kVector);
  shared.FillWeights(args, Rows::kVector);
  __syncthreads();

  const int lane = sm90::LaneIndex();
  const uint32_t plane = args.n * args.n;
  const uint32_t stride = gridDim.x * (kThreads / sm90::kWarpSize) * kTilePairs;
  // Pairs are numbered as the result has them, so that a tile's values of one head are neighbours.
  for (uint32_t first =
           (blockIdx.x * (kThreads / sm90::kWarpSize) + sm90::WarpIndex()) * kTilePairs;
       first < args.pairs; first += stride) {
    const T* from[2];
    int64_t to[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Lanes past the end write the last pair again.
      uint32_t pair = min(first + 8 * half + lane / 4, args.pairs - 1);
      const uint32_t batch = pair / plane;
      const uint32_t within = pair - batch * plane;
      if (args.transposed) pair = batch * plane + within % args.n * args.n + within / args.n;
      from[half] = static_cast<const T*>(args.z) + int64_t{pair} * kChannels;
      to[half] = int64_t{batch * plane} * args.heads + within;
    }
    Rows rows;
    rows.Load(from);
    uint32_t normal[Rows::kSteps][4];
    rows.Normalize(normal, shared.norm, args.eps);
#pragma unroll 1
    for (int tile = 0; tile * kTileHeads < args.heads; ++tile) {
      float sums[2][4] = {};
#pragma unroll
      for (int step = 0; step < Rows::kSteps; step += 2) {
        const uint4 b = shared.weights[tile][step / 2][lane];
        sm80::WarpMma<gpu::BFloat16>(sums[0], normal[step], b.x, b.y);
        sm80::WarpMma<gpu::BFloat16>(sums[1], normal[step + 1], b.z, b.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int head = tile * kTileHeads + lane % 4 * 2 + i % 2;
        if (head >= args.heads) continue;
        gpu::StoreFloat(args.out.data, args.out.dtype, to[i / 2] + int64_t{head} * plane,
                        sums[0][i] + sums[1][i]);
      }
    }
  }
}

Result<Plan> PlanBias(const Problem& problem, const DeviceInfo& device, const PlanOptions&) {
  const BiasParams p = BiasParamsOf(problem);
  const int64_t pairs = p.batch * p.n * p.n;
  if (p.heads > kMostHeads) return Decline("it takes at most ", kMostHeads, " heads");
  if (pairs > INT32_MAX) return Decline("it takes fewer than 2^31 pairs");
  return sm90::PlanForRows(p.dtype, p.product, p.channels, [&]<typename T, int kChannels>() {
    const int weight_bytes = static_cast<int>(RoundUp(p.heads, kTileHeads)) * kChannels * 2;
    const gpu::Grid grid = {
        .blocks = std::min<int64_t>(device.processors * BlocksPerProcessor(kChannels),
                                    CeilDiv(pairs, kThreads / sm90::kWarpSize * kTilePairs)),
        .threads = kThreads,
        .shared_bytes = static_cast<int>(sizeof(sm90::NormTable<kChannels>)) + weight_bytes,
        .pdl = true};
    return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 1),
                .launch = [p, pairs, grid, operands = Operands(problem)](const LaunchArgs& args) {
                  return gpu::Launch(
                      ProjectBias<T, kChannels>, grid, args.stream,
                      {args.inputs[kBiasZ], operands.input(args, kBiasNormWeight),
                       operands.input(args, kBiasNormBias), operands.input(args, kBiasProjWeight),
                       operands.output(args, 0), static_cast<uint32_t>(pairs),
                       static_cast<uint32_t>(p.n), static_cast<int>(p.heads), p.transposed, p.eps});
                }};
  });
}

const bool kBiasKernelRegistered =
    RegisterKernel({"pair_bias",
                    "pair_bias.sm90",
                    "The norm and the projection in one pass over z.",
                    gpu::kBackend,
                    sm90::kArch,
                    kUntriedPriority,
                    {},
                    PlanBias});

}  // namespace
}  // namespace kernelserve::attention_pair_bias
