// The gradients of a pair bias in one pass over z, in f32. A warp takes a pair at a time. Each lane
// keeps four channels of the folded weight, and of its gradient, in registers.
#include <algorithm>

#include "kernels/lib/backward/schema.h"
#include "kernels/lib/backward/sm90/pair_layers.h"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/pairformer/schema.h"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/sm90/tma.cuh"

namespace kernelserve::backward::hopper {
namespace {

constexpr int kBiasHeads = 16;  // At most.
constexpr int kBiasWarps = 8;
constexpr int kLanes = sm90::kWarpSize;  // Also the pairs of a warp's run.
constexpr int kLaneChannels = kWidth / kLanes;
constexpr int kPairsAtOnce = 4;

struct PairBiasArgs {
  const void* z;
  void* dz;
  const float* d_bias;
  FoldedMatrix matrix;
  int pairs, plane;
  float eps;
  float* d_weights;  // [block,head,kWidth]
};

template <typename T>
class PairBiasWarp {
 public:
  __device__ explicit PairBiasWarp(const PairBiasArgs& args) : args_(args) {
    const FoldedMatrix& m = args.matrix;
#pragma unroll
    for (int head = 0; head < kBiasHeads; ++head) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        const int channel = sm90::LaneIndex() * kLaneChannels + i;
        const int at = min(head, m.rows - 1) * kWidth + channel;
        weights_[head][i] = Load(m.weight, at) * Load(m.norm_weight, channel);
      }
      // The norm's gradient subtracts a mean, which centred weights have taken out already.
      Center(weights_[head]);
    }
  }

  // Takes kLanes pairs. `by_pair` is the warp's own shared memory.
  __device__ void Run(int first, int next, float4 (&by_pair)[kBiasHeads / 4][kLanes]) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBiasHeads / 4; ++i) by_pair[i][sm90::LaneIndex()] = d_bias_[i];
    __syncwarp();
    FetchBias(next);
#pragma unroll 1
    for (int pair = 0; pair < kLanes; pair += kPairsAtOnce) {
      float x[kPairsAtOnce][kLaneChannels];
#pragma unroll
      for (int i = 0; i < kPairsAtOnce * kLaneChannels; ++i) {
        x[i / kLaneChannels][i % kLaneChannels] =
            gpu::ToFloat(z_[i / kLaneChannels].values[i % kLaneChannels]);
      }
      FetchPairs(pair + kPairsAtOnce < kLanes ? first + pair + kPairsAtOnce : next);
      if (sm90::LaneIndex() == 0 && next + pair + kPairsAtOnce <= args_.pairs) {
        sm90::BulkPrefetch(At(args_.z, next + pair), kPairsAtOnce * kWidth * sizeof(T));
      }
      float rstd[kPairsAtOnce];
#pragma unroll
      for (int i = 0; i < kPairsAtOnce; ++i) rstd[i] = Standardize(x[i]);
      Lane dz[kPairsAtOnce];
#pragma unroll
      for (int i = 0; i < kPairsAtOnce; ++i) dz[i] = Backward(x[i], rstd[i], by_pair, pair + i);
#pragma unroll
      for (int i = 0; i < kPairsAtOnce; ++i) {
        if (first + pair + i < args_.pairs) *At(args_.dz, first + pair + i) = dz[i];
      }
    }
  }

  // Pairs past the end repeat the last, and have no gradient.
  __device__ void FetchPairs(int first) {
#pragma unroll
    for (int i = 0; i < kPairsAtOnce; ++i) z_[i] = *At(args_.z, min(first + i, args_.pairs - 1));
  }

  __device__ void FetchBias(int first) {
    const int pair = first + sm90::LaneIndex();
    const int heads = args_.matrix.rows;
    const float* from =
        args_.d_bias + int64_t{pair / args_.plane} * (heads - 1) * args_.plane + pair;
    const auto load = [&](int head) {
      return pair < args_.pairs && head < heads ? from[head * args_.plane] : 0;
    };
#pragma unroll
    for (int i = 0; i < kBiasHeads; i += 4) {
      d_bias_[i / 4] = {load(i), load(i + 1), load(i + 2), load(i + 3)};
    }
  }

  __device__ void AddTo(float (&sums)[kBiasHeads][kWidth], bool is_first) const {
#pragma unroll
    for (int i = 0; i < kBiasHeads * kLaneChannels; ++i) {
      float& sum = sums[i / kLaneChannels][sm90::LaneIndex() * kLaneChannels + i % kLaneChannels];
      sum = (is_first ? 0 : sum) + d_weights_[i / kLaneChannels][i % kLaneChannels];
    }
  }

 private:
  using Lane = gpu::Vector<T, kLaneChannels>;
  using Values = float[kLaneChannels];

  __device__ static float Load(TensorRef from, int at) {
    return gpu::LoadFloat(from.data, from.dtype, at);
  }
  __device__ static Lane* At(const void* tensor, int pair) {
    return static_cast<Lane*>(const_cast<void*>(tensor)) + int64_t{pair} * kLanes +
           sm90::LaneIndex();
  }

  template <typename Term>
  __device__ static float Mean(Term term) {
    return gpu::LaneSum<kLanes>(term(0) + term(1) + term(2) + term(3)) * (1.0F / kWidth);
  }

  __device__ static void Center(Values& values) {
    const float mean = Mean([&](int i) { return values[i]; });
#pragma unroll
    for (float& value : values) value -= mean;
  }

  __device__ float Standardize(Values& x) const {
    Center(x);
    const float rstd = rsqrtf(Mean([&](int i) { return x[i] * x[i]; }) + args_.eps);
#pragma unroll
    for (float& value : x) value *= rstd;
    return rstd;
  }

  __device__ Lane Backward(const Values& x, float rstd,
                           const float4 (&by_pair)[kBiasHeads / 4][kLanes], int pair) {
    Values g = {};
#pragma unroll
    for (int head = 0; head < kBiasHeads; ++head) {
      const float4 four = by_pair[head / 4][pair];
      const float d[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        g[i] = fmaf(d[head % 4], weights_[head][i], g[i]);
        d_weights_[head][i] = fmaf(d[head % 4], x[i], d_weights_[head][i]);
      }
    }
    const float slope = Mean([&](int i) { return g[i] * x[i]; });
    Lane dz;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      dz.values[i] = gpu::FromFloat<T>(rstd * fmaf(-slope, x[i], g[i]));
    }
    return dz;
  }

  const PairBiasArgs& args_;
  Values weights_[kBiasHeads];
  Values d_weights_[kBiasHeads] = {};
  // On their way.
  Lane z_[kPairsAtOnce];
  float4 d_bias_[kBiasHeads / 4];
};

template <typename T>
__global__ void __launch_bounds__(kBiasWarps* kLanes, 1)
    PairBiasGradients(const __grid_constant__ PairBiasArgs args) {
  __shared__ float4 by_pair[kBiasWarps][kBiasHeads / 4][kLanes];
  __shared__ float sums[kBiasHeads][kWidth];
  gpu::PdlWait();
  const int index = sm90::WarpIndex();
  const int stride = gridDim.x * kBiasWarps * kLanes;
  int first = (blockIdx.x * kBiasWarps + index) * kLanes;
  PairBiasWarp<T> warp(args);
  warp.FetchBias(first);
  warp.FetchPairs(first);
  for (; first < args.pairs; first += stride) warp.Run(first, first + stride, by_pair[index]);
#pragma unroll 1
  for (int turn = 0; turn < kBiasWarps; ++turn) {
    if (turn == index) warp.AddTo(sums, turn == 0);
    __syncthreads();
  }
  const int count = args.matrix.rows * kWidth;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    args.d_weights[blockIdx.x * count + i] = sums[i / kWidth][i % kWidth];
  }
}

}  // namespace

bool PairBiasBackward(Sequence& s, const PairBiasGradient& bias) {
  const Tensor z = s.Input(bias.z);
  const int64_t heads = bias.d_bias.lines.sizes[2];
  if (z.width() != kWidth || z.tensor.dtype == DType::kF16 || heads > kBiasHeads ||
      z.rows() >= kMostPairs || !s.Input(bias.norm).present()) {
    return false;
  }
  const Sequence::Scope scope(s);
  const int64_t blocks = std::min(CeilDiv(z.rows(), 2 * kBiasWarps * kLanes), s.processors());
  const Tensor terms = s.Matrix(DType::kF32, heads, 2 * kWidth);
  const PairBiasArgs args = {
      .z = z.data(),
      .dz = s.Output(kDz).data(),
      .d_bias = bias.d_bias.data<float>(),
      .matrix = {s.Input(bias.weight).tensor,
                 {},
                 s.Input(bias.norm).tensor,
                 s.Input(bias.norm + 1).tensor,
                 static_cast<int>(heads)},
      .pairs = static_cast<int>(z.rows()),
      .plane = static_cast<int>(bias.d_bias.width() * bias.d_bias.width()),
      .eps = pairformer::OptionsOf(s.problem()).eps,
      .d_weights = s.Matrix(DType::kF32, blocks * heads, kWidth).data<float>()};
  const auto kernel =
      z.tensor.dtype == DType::kF32 ? PairBiasGradients<float> : PairBiasGradients<gpu::BFloat16>;
  s.Launch({.bytes = 8.0 * static_cast<double>(z.rows()) * kWidth}, [&](Stream* stream) -> Status {
    KS_RETURN_IF_ERROR(gpu::Launch(
        kernel, {.blocks = blocks, .threads = kBiasWarps * kLanes, .pdl = true}, stream, args));
    // A softmax's gradient sums to 0, so the folded bias has none.
    const UnfoldedMatrix matrix = {args.matrix, GradientOf(s, bias.weight).data<float>(), nullptr,
                                   terms.data<float>()};
    return Unfold({{matrix}, args.d_weights, nullptr, static_cast<int>(blocks)}, stream);
  });
  SumNormTerms(s, bias.norm, terms);
  return true;
}

}  // namespace kernelserve::backward::hopper
