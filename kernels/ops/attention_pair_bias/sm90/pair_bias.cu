// pair_bias in one pass over z. Each warp normalises 16 pairs in its registers, and multiplies them
// by the weights of a few heads at a time. Memory bounds it, even with products in f32, so it needs
// no pipeline beyond having many warps.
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
  bool exact;
  float eps;
};

template <int kChannels>
struct BiasShared {
  sm90::NormTable<kChannels> norm;
  // Only the tiles of heads that exist have memory.
  union {
    // The B fragments of two steps, for each lane.
    uint32_t narrow[kMostHeads / kTileHeads][kChannels / 32][sm90::kWarpSize][4];
    // A step's weights, for each lane of a quad.
    float2 wide[kMostHeads][kChannels / 16][4][2];
  };

  __device__ void FillWeights(const BiasArguments& args, int vector) {
    const int count = RoundUp(args.heads, kTileHeads) * kChannels;
    // The first threads are busy with the norm.
    for (int at = (kThreads - 1 - threadIdx.x) * gpu::kPack; at < count;
         at += kThreads * gpu::kPack) {
      const int head = at / kChannels;
      const gpu::Pack pack = gpu::LoadPack(args.weight.data, args.weight.dtype, at,
                                           head < args.heads ? gpu::kPack : 0);
#pragma unroll
      for (int i = 0; i < gpu::kPack; i += 2) {
        const int column = sm90::ColumnOf(at % kChannels + i, vector);
        const int quad_lane = column % 8 / 2;
        if (args.exact) {
          wide[head][column / 16][quad_lane][column / 8 % 2] = {pack.values[i], pack.values[i + 1]};
        } else {
          narrow[head / kTileHeads][column / 32][head % kTileHeads * 4 + quad_lane]
                [column / 8 % 4] = gpu::Pack2<gpu::BFloat16>(pack.values[i], pack.values[i + 1]);
        }
      }
    }
  }

  // Both call store(half, head, value), also for some heads past the last.
  template <typename Store>
  __device__ void Multiply(const uint32_t (&normal)[kChannels / 16][4], int heads,
                           Store store) const {
    const int lane = sm90::LaneIndex();
#pragma unroll 1
    for (int tile = 0; tile * kTileHeads < heads; ++tile) {
      float sums[2][4] = {};
#pragma unroll
      for (int step = 0; step < kChannels / 16; step += 2) {
        const auto b = *reinterpret_cast<const uint4*>(narrow[tile][step / 2][lane]);
        sm80::WarpMma<gpu::BFloat16>(sums[0], normal[step], b.x, b.y);
        sm80::WarpMma<gpu::BFloat16>(sums[1], normal[step + 1], b.z, b.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store(i / 2, tile * kTileHeads + lane % 4 * 2 + i % 2, sums[0][i] + sums[1][i]);
      }
    }
  }

  template <typename Store>
  __device__ void Multiply(const float2 (&normal)[kChannels / 4], int heads, Store store) const {
    const int quad_lane = threadIdx.x % 4;
#pragma unroll 1
    for (int first = 0; first < heads; first += 4) {
      float own[2] = {};  // Each lane of a quad keeps one of four heads.
#pragma unroll
      for (int head = 0; head < 4; ++head) {
        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < kChannels / 4; ++i) {
          const auto four = *reinterpret_cast<const float4*>(wide[first + head][i / 4][quad_lane]);
          const float2 w = i % 4 < 2 ? float2{four.x, four.y} : float2{four.z, four.w};
          sums[i % 2] = fmaf(normal[i].x, w.x, fmaf(normal[i].y, w.y, sums[i % 2]));
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float sum = gpu::LaneSum<4>(sums[half]);
          if (head == quad_lane) own[half] = sum;
        }
      }
      store(0, first + quad_lane, own[0]);
      store(1, first + quad_lane, own[1]);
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
    const auto by = rows.Measure(args.eps);
    const auto store = [&](int half, int head, float value) {
      if (head >= args.heads) return;
      gpu::StoreFloat(args.out.data, args.out.dtype, to[half] + int64_t{head} * plane, value);
    };
    if (args.exact) {
      float2 normal[kChannels / 4];
#pragma unroll
      for (int i = 0; i < kChannels / 4; ++i) normal[i] = rows.Normal(i, by, shared.norm);
      shared.Multiply(normal, args.heads, store);
    } else {
      uint32_t normal[Rows::kSteps][4];
      rows.Normalize(normal, by, shared.norm);
      shared.Multiply(normal, args.heads, store);
    }
  }
}

Result<Plan> PlanBias(const Problem& problem, const DeviceInfo& device, const PlanOptions&) {
  const BiasParams p = BiasParamsOf(problem);
  const int64_t pairs = p.batch * p.n * p.n;
  if (p.heads > kMostHeads) return Decline("it takes at most ", kMostHeads, " heads");
  if (pairs > INT32_MAX) return Decline("it takes fewer than 2^31 pairs");
  return sm90::PlanForRows(p.dtype, p.channels, [&]<typename T, int kChannels>() {
    const int weight_bytes =
        static_cast<int>(RoundUp(p.heads, kTileHeads)) * kChannels * SizeOf(p.product);
    const gpu::Grid grid = {
        .blocks = std::min<int64_t>(device.processors * BlocksPerProcessor(kChannels),
                                    CeilDiv(pairs, kThreads / sm90::kWarpSize * kTilePairs)),
        .threads = kThreads,
        .shared_bytes = static_cast<int>(sizeof(sm90::NormTable<kChannels>)) + weight_bytes,
        .pdl = true};
    return Plan{
        .estimated_seconds = EstimateSeconds(problem.cost, device, 1),
        .launch = [p, pairs, grid, operands = Operands(problem)](const LaunchArgs& args) {
          return gpu::Launch(
              ProjectBias<T, kChannels>, grid, args.stream,
              {args.inputs[kBiasZ], operands.input(args, kBiasNormWeight),
               operands.input(args, kBiasNormBias), operands.input(args, kBiasProjWeight),
               operands.output(args, 0), static_cast<uint32_t>(pairs), static_cast<uint32_t>(p.n),
               static_cast<int>(p.heads), p.transposed, p.product == DType::kF32, p.eps});
        }};
  });
}

const bool kBiasKernelRegistered = gpu::RegisterSm90Kernel(
    "pair_bias", "The norm and the projection in one pass over z.", PlanBias);

}  // namespace
}  // namespace kernelserve::attention_pair_bias
