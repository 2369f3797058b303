// triangle_attention_core in f32, for heads of up to 32 channels, on any GPU.
//
// A head is so short that a thread can keep two whole queries and their results in registers. Four
// lanes share those queries, each with a quarter of the keys and a softmax of its own, and merge at
// the end. So even the single representation, which has one row, fills a card.
#include <cfloat>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/tensor_ref.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention::simt {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = 4;    // That share queries.
constexpr int kQueries = 2;  // Of a thread.
constexpr int kKeys = 4;     // Of a thread, between two rescalings.
constexpr int kBlockQueries = kThreads / kLanes * kQueries;
constexpr int kTileKeys = 128;
// Low enough to hide a key beside any other, and finite so that hidden keys are equal.
constexpr float kHidden = -FLT_MAX;

using Four = gpu::Vector<float>;

struct Arguments {
  CoreParams p;
  const float* q;
  const float* k;
  const float* v;
  const float* bias;
  TensorRef mask;
  float* out;
};

template <int kSize>
struct Tile {
  // The padding puts the keys of neighbouring lanes in different banks.
  Four k[kTileKeys][kSize / 4 + 1];
  Four v[kTileKeys][kSize / 4 + 1];
  bool hidden[kTileKeys];

  // Keys past the last are zeros.
  __device__ void Load(const Arguments& args, int64_t head, int64_t first) {
    const CoreParams& p = args.p;
#pragma unroll
    for (int step = 0; step < kSize / 4; ++step) {
      const int i = step * kThreads + static_cast<int>(threadIdx.x);
      const int key = i / (kSize / 4);
      const int four = i % (kSize / 4);
      const int64_t at = (head * p.keys + first + key) * (p.head_size / 4) + four;
      const bool exists = first + key < p.keys && 4 * four < p.head_size;
      k[key][four] = exists ? reinterpret_cast<const Four*>(args.k)[at] : Four();
      v[key][four] = exists ? reinterpret_cast<const Four*>(args.v)[at] : Four();
    }
    static_assert(kTileKeys == kThreads);
    const int64_t key = first + threadIdx.x;
    hidden[threadIdx.x] =
        args.mask.data != nullptr && key < p.keys &&
        gpu::LoadFloat(args.mask.data, args.mask.dtype, head / p.heads * p.keys + key) == 0;
  }
};

// One query's softmax over the keys that a lane has seen.
template <int kSize>
struct Query {
  float q[kSize];
  float out[kSize] = {};
  float top = kHidden;
  float total = 0;

  __device__ void Rescale(float new_top) {
    const float factor = expf(top - new_top);
    top = new_top;
    total *= factor;
#pragma unroll
    for (float& value : out) value *= factor;
  }

  // Turns logits into weights.
  __device__ void Weigh(float (&logits)[kKeys]) {
    float largest = top;
#pragma unroll
    for (const float logit : logits) largest = fmaxf(largest, logit);
    if (largest > top) Rescale(largest);
#pragma unroll
    for (float& logit : logits) {
      logit = expf(logit - top);
      total += logit;
    }
  }
};

// The lane takes the tile's keys `first`, first + kLanes and so on, of which `left` exist from
// there.
template <int kSize>
__device__ inline void AddKeys(Query<kSize> (&queries)[kQueries], const Tile<kSize>& tile,
                               int first, int64_t left, const float (&bias)[kQueries][kKeys],
                               float scale) {
  float weights[kQueries][kKeys] = {};
#pragma unroll
  for (int c = 0; c < kSize; ++c) {
#pragma unroll
    for (int j = 0; j < kKeys; ++j) {
      const Four k = tile.k[first + j * kLanes][c / 4];
#pragma unroll
      for (int i = 0; i < kQueries; ++i) weights[i][j] += queries[i].q[c] * k.values[c % 4];
    }
  }
#pragma unroll
  for (int i = 0; i < kQueries; ++i) {
#pragma unroll
    for (int j = 0; j < kKeys; ++j) {
      const float logit =
          tile.hidden[first + j * kLanes] ? kHidden : weights[i][j] * scale + bias[i][j];
      weights[i][j] = j * kLanes < left ? logit : -INFINITY;
    }
    queries[i].Weigh(weights[i]);
  }
#pragma unroll
  for (int j = 0; j < kKeys; ++j) {
#pragma unroll
    for (int c = 0; c < kSize; ++c) {
      const Four v = tile.v[first + j * kLanes][c / 4];
#pragma unroll
      for (int i = 0; i < kQueries; ++i) queries[i].out[c] += weights[i][j] * v.values[c % 4];
    }
  }
}

template <int kSize>
__global__ void __launch_bounds__(kThreads) AttendInF32(const Arguments args) {
  __shared__ Tile<kSize> tile;
  gpu::PdlBegin();
  const CoreParams& p = args.p;
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  const int64_t blocks = CeilDiv(p.queries, kBlockQueries);
  const int64_t head = blockIdx.x / blocks;  // Among those of all rows.
  const int64_t bias_head = head / (p.rows * p.heads) * p.heads + head % p.heads;

  Query<kSize> queries[kQueries];
  int64_t at[kQueries];
  const float* biases[kQueries];
#pragma unroll
  for (int i = 0; i < kQueries; ++i) {
    // Threads past the end write the last query again.
    const int64_t wanted =
        blockIdx.x % blocks * kBlockQueries + threadIdx.x / kLanes * kQueries + i;
    const int64_t query = wanted < p.queries ? wanted : p.queries - 1;
    at[i] = (head * p.queries + query) * p.head_size;
    biases[i] = args.bias + (bias_head * p.queries + query) * p.keys;
#pragma unroll
    for (int c = 0; c < kSize; ++c) queries[i].q[c] = c < p.head_size ? args.q[at[i] + c] : 0;
  }

  // The bias is fetched one step ahead.
  float next[kQueries][kKeys];
  const auto fetch = [&](int64_t first) {
#pragma unroll
    for (int n = 0; n < kQueries * kKeys; ++n) {
      const int64_t key = first + lane + n % kKeys * kLanes;
      next[n / kKeys][n % kKeys] = key < p.keys ? biases[n / kKeys][key] : 0;
    }
  };
  fetch(0);
  for (int64_t first = 0; first < p.keys; first += kLanes * kKeys) {
    if (first % kTileKeys == 0) {
      __syncthreads();
      tile.Load(args, head, first);
      __syncthreads();
    }
    float bias[kQueries][kKeys];
#pragma unroll
    for (int n = 0; n < kQueries * kKeys; ++n)
      bias[n / kKeys][n % kKeys] = next[n / kKeys][n % kKeys];
    fetch(first + kLanes * kKeys);
    AddKeys(queries, tile, static_cast<int>(first % kTileKeys) + lane, p.keys - first - lane, bias,
            p.scale);
  }

#pragma unroll
  for (int i = 0; i < kQueries; ++i) {
    queries[i].Rescale(gpu::LaneMax<kLanes>(queries[i].top));
    const float total = gpu::LaneSum<kLanes>(queries[i].total);
#pragma unroll
    for (int c = 0; c < kSize; ++c) {
      const float sum = gpu::LaneSum<kLanes>(queries[i].out[c]);
      if (c % kLanes == lane && c < p.head_size) args.out[at[i] + c] = sum / total;
    }
  }
}

Result<Plan> PlanSimt(const Problem& problem, const DeviceInfo& device, const PlanOptions&) {
  const CoreParams p = CoreParamsOf(problem);
  if (p.dtype != DType::kF32 || problem.input(kCoreBias).dtype != DType::kF32) {
    return Decline("it needs f32 input");
  }
  if (p.head_size > 32 || p.head_size % 4 != 0) {
    return Decline("it needs a head size that is a multiple of 4, up to 32");
  }
  const gpu::Grid grid =
      gpu::WithPdl({p.batch * p.rows * p.heads * CeilDiv(p.queries, kBlockQueries), kThreads},
                   gpu::SupportsPdl(device));
  if (grid.blocks > INT32_MAX) return Decline("it takes fewer than 2^31 blocks of queries");
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 0.1),
              .launch = [p, grid, operands = Operands(problem)](const LaunchArgs& args) {
                const auto input = [&](int i) { return static_cast<const float*>(args.inputs[i]); };
                return gpu::Launch(
                    p.head_size <= 24 ? AttendInF32<24> : AttendInF32<32>, grid, args.stream,
                    {p, input(kCoreQ), input(kCoreK), input(kCoreV), input(kCoreBias),
                     operands.input(args, kCoreMask), static_cast<float*>(args.outputs[0])});
              }};
}

const bool kRegistered =
    RegisterKernel({.op = "triangle_attention_core",
                    .name = "triangle_attention_core.simt",
                    .doc = "f32, with whole queries in each thread's registers.",
                    .backend = gpu::kBackend,
                    .priority = kPortablePriority + 1,
                    .plan = PlanSimt});

}  // namespace
}  // namespace kernelserve::triangle_attention::simt
