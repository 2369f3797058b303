// The linear layers, for D and H up to kSide. A block keeps the terms of two matrices in shared
// memory, and takes kSide pairs at a time. A pair's channels stay in the registers of four lanes,
// from the load through the norm to the products.
#pragma once

#include "kernels/ops/trimul/f32/sm90/products.cuh"
#include "kernels/ops/trimul/f32/tensors.cuh"

namespace kernelserve::trimul::f32::hopper {

inline constexpr int kLayerSteps = kSide / 16;
using Channels = Sums;  // Of the thread's two pairs.

// A value for each channel, and 0 past the last.
struct ChannelVector {
  float2 pairs[kSide / 2];

  template <typename At>
  __device__ void Fill(int width, const At& at) {
    const int c = 2 * threadIdx.x;
    if (c < kSide) pairs[c / 2] = c < width ? float2{at(c), at(c + 1)} : float2{};
  }

  // For element i of Channels.
  __device__ float operator[](int i) const {
    const float2 pair = pairs[(ColumnOf(i) + ThreadColumn()) / 2];
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

struct LayerNorm {
  ChannelVector gains;
  ChannelVector biases;

  __device__ void Fill(const Tensors& t, int weight, int width) {
    gains.Fill(width, [&](int c) { return t.inputs[weight][c]; });
    biases.Fill(width, [&](int c) { return t.Bias(weight, c); });
  }

  // Values past `width` are 0 before and after.
  __device__ void Apply(Channels& values, int width, float eps) const {
    float sums[2] = {};
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) sums[RowOf(i)] += values[i];
    const auto mean_of = [&](float sum) {
      return attention::fmha::QuadSum(sum) / static_cast<float>(width);
    };
    const float means[] = {mean_of(sums[0]), mean_of(sums[1])};
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) {
      if (ColumnOf(i) / 8 * 8 < width) values[i] -= means[RowOf(i)];
      squares[RowOf(i)] = fmaf(values[i], values[i], squares[RowOf(i)]);
    }
    const float scales[] = {1 / sqrtf(mean_of(squares[0]) + eps),
                            1 / sqrtf(mean_of(squares[1]) + eps)};
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) {
      values[i] = fmaf(values[i] * scales[RowOf(i)], gains[i], biases[i]);
    }
  }
};

struct LayerStorage {
  TermTile<kSide> matrices[2][kTerms];
  ChannelVector biases[2];
  LayerNorm norms[2];
  // Half of each thread's output gates, for which it has no registers beside to_out's products.
  float gates[kSide / 4][kBlockThreads];

  // line_at(row) gives `k` values, or null for zeros.
  template <typename LineAt>
  __device__ void FillMatrix(int matrix, int k, const LineAt& line_at) {
    constexpr int kChunks = kSide / 8;
    const int chunk = threadIdx.x % kChunks;
#pragma unroll 4
    for (int row = threadIdx.x / kChunks; row < kSide; row += kBlockThreads / kChunks) {
      const float* line = line_at(row);
      gpu::Quad quads[2] = {};
      if (line != nullptr && 8 * chunk < k) {
        quads[0] = reinterpret_cast<const gpu::Quad*>(line)[2 * chunk];
        quads[1] = reinterpret_cast<const gpu::Quad*>(line)[2 * chunk + 1];
      }
      Fragments<1> run;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* values = quads[i / 2].values + i % 2 * 2;
        run.Set(0, i, SplitKeepingInf(values[0], values[1]));
      }
#pragma unroll
      for (int t = 0; t < kTerms; ++t) {
        sm90::StoreShared(matrices[matrix][t].address() + chunk / 8 * TermTile<kSide>::kChunkBytes +
                              sm90::SwizzledOffset(row, chunk % 8),
                          run.terms[t][0]);
      }
    }
  }
};

static_assert(sizeof(LayerStorage) <= sm90::kMaxSharedBytes);

template <auto kSplit>
__device__ inline Fragments<kLayerSteps> SplitChannels(const Channels& values) {
  Fragments<kLayerSteps> fragments;
#pragma unroll
  for (int i = 0; i < kSide / 2; i += 2)
    fragments.Set(i / 8, i / 2 % 4, kSplit(values[i], values[i + 1]));
  return fragments;
}

__device__ inline float Gated(float value, float logit) {
  return sm90::TimesSigmoid(value, -sm90::kLog2OfE * logit);
}

// The thread's two pairs in one tile. Those past the window's end repeat its last.
struct OwnPairs {
  int positions[2];
  int pairs[2];
  bool exist[2];

  __device__ OwnPairs(const Window& window, int first) {
    const int size = static_cast<int>(window.size());
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      exist[r] = first + OwnLine(r) < size;
      positions[r] = min(first + OwnLine(r), size - 1);
      pairs[r] = static_cast<int>(window.Pair(positions[r]));
    }
  }

  // Of the thread's first channel, in x or the output.
  __device__ int64_t Offset(const Tensors& t, int r) const {
    return int64_t{pairs[r]} * t.d + ThreadColumn();
  }

  __device__ void LoadX(const Tensors& t, Channels& values) const {
#pragma unroll
    for (int i = 0; i < kSide / 2; i += 2) {
      const auto* at =
          reinterpret_cast<const float2*>(t.inputs[kX] + Offset(t, RowOf(i)) + ColumnOf(i));
      const float2 pair = ColumnOf(i) < t.d ? __ldg(at) : float2{};
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }

  __device__ void PrefetchX(const Tensors& t) const {
    const int channel = 16 * ThreadColumn();  // A line of the cache for each lane of the quad.
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (channel < t.d) sm90::PrefetchLine(t.inputs[kX] + int64_t{pairs[r]} * t.d + channel);
    }
  }
};

// Calls visit(pairs, terms of their normalised x) for each of this block's tiles, once shared
// memory is filled.
template <typename Visit>
__device__ inline void ForEachTile(const Tensors& t, const Window& window, LayerStorage& shared,
                                   const Visit& visit) {
  shared.norms[0].Fill(t, kNormWeight, t.d);
  sm90::FenceSharedForAsync();
  __syncthreads();
  BeginTurns();
  const int stride = gridDim.x * kSide;
  OwnPairs next(window, blockIdx.x * kSide);
#pragma unroll 1
  for (int first = blockIdx.x * kSide; first < window.size(); first += stride) {
    const OwnPairs own = next;
    Channels values;
    own.LoadX(t, values);
    next = OwnPairs(window, first + stride);  // Its divisions run while the loads are in flight.
    next.PrefetchX(t);
    shared.norms[0].Apply(values, t.d, t.p.eps);
    Fragments<kLayerSteps> terms = SplitChannels<mma::SplitUnscaled>(values);
    visit(own, terms);
  }
}

// Each matrix holds 64 channels of the projection, and then their gates.
__device__ inline void Project(const Tensors& t, const ProjectStep& step, LayerStorage& shared) {
  constexpr int kChannels = kSide / 2;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const auto weight = [&](int row) { return row < kChannels ? step.weight : step.gate_weight; };
    const auto channel = [&](int row) { return half * kChannels + row % kChannels; };
    shared.FillMatrix(half, t.d, [&](int row) {
      return channel(row) < t.h ? t.inputs[weight(row)] + channel(row) * t.d : nullptr;
    });
    shared.biases[half].Fill(
        kSide, [&](int row) { return channel(row) < t.h ? t.Bias(weight(row), channel(row)) : 0; });
  }
  const int64_t size = step.window.size();
  ForEachTile(t, step.window, shared, [&](const OwnPairs& own, Fragments<kLayerSteps>& terms) {
    const float masks[] = {LoadOr(t.mask, own.pairs[0], 1), LoadOr(t.mask, own.pairs[1], 1)};
#pragma unroll 1
    for (int top = 0; top < t.h; top += kChannels) {
      Sums sums;
      IssueProducts(sums, terms, shared.matrices[top / kChannels]);
      AwaitProducts(sums);
      const ChannelVector& biases = shared.biases[top / kChannels];
      float* out = static_cast<float*>(step.out) + (top + ThreadColumn()) * size;
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) {
        const int gate = i + kChannels / 2;
        const float value = Gated(sums[i] + biases[i], sums[gate] + biases[gate]) * masks[RowOf(i)];
        if (own.exist[RowOf(i)] && top + ColumnOf(i) / 8 * 8 < t.h) {
          out[ColumnOf(i) * size + own.positions[RowOf(i)]] = value;
        }
      }
    }
  });
}

// The matrices are the output gate and to_out.
__device__ inline void Finish(const Tensors& t, const FinishStep& step, LayerStorage& shared) {
#pragma unroll 1
  for (int layer = 0; layer < 2; ++layer) {
    const int weight = layer == 0 ? kOutGateWeight : kToOutWeight;
    const int k = layer == 0 ? t.d : t.h;
    const int width = layer == 0 && !t.p.gate_after ? t.h : t.d;
    shared.FillMatrix(layer, k,
                      [&](int row) { return row < width ? t.inputs[weight] + row * k : nullptr; });
    shared.biases[layer].Fill(width, [&](int c) { return t.Bias(weight, c); });
  }
  shared.norms[1].Fill(t, kToOutNormWeight, t.h);
  const int64_t size = step.window.size();
  ForEachTile(t, step.window, shared, [&](const OwnPairs& own, Fragments<kLayerSteps>& terms) {
    // A warp's pairs are half a line of the cache in each channel.
    const int warp_first = __shfl_sync(~0U, own.positions[0], 0);
    for (int c = sm90::LaneIndex(); c < t.h; c += sm90::kWarpSize) {
      sm90::PrefetchLine(step.sums + c * size + warp_first);
    }
    Channels gates;
    IssueProducts(gates, terms, shared.matrices[0]);
    AwaitProducts(gates);
    Channels values;
    const float* sums = step.sums + ThreadColumn() * size;
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) {
      const float* at = sums + ColumnOf(i) * size + own.positions[RowOf(i)];
      values[i] = ColumnOf(i) / 8 * 8 < t.h ? __ldg(at) : 0;
    }
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) gates[i] = Gated(1, gates[i] + shared.biases[0][i]);
    shared.norms[1].Apply(values, t.h, t.p.eps);
    if (!t.p.gate_after) {
#pragma unroll
      for (int i = 0; i < kSide / 2; ++i) values[i] *= std::exchange(gates[i], 1.0F);
    }
#pragma unroll
    for (int i = 0; i < kSide / 4; ++i) shared.gates[i][threadIdx.x] = gates[i];
    terms = SplitChannels<SplitKeepingInf>(values);
    IssueProducts(values, terms, shared.matrices[1]);
    AwaitProducts(values);
#pragma unroll
    for (int i = 0; i < kSide / 4; ++i) gates[i] = shared.gates[i][threadIdx.x];
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) values[i] = (values[i] + shared.biases[1][i]) * gates[i];
    if (t.p.residual) {
      Channels x;
      own.LoadX(t, x);
#pragma unroll
      for (int i = 0; i < kSide / 2; ++i) values[i] += x[i];
    }
#pragma unroll
    for (int i = 0; i < kSide / 2; i += 2) {
      if (!own.exist[RowOf(i)] || ColumnOf(i) >= t.d) continue;
      *reinterpret_cast<float2*>(t.out + own.Offset(t, RowOf(i)) + ColumnOf(i)) = {values[i],
                                                                                   values[i + 1]};
    }
  });
}

}  // namespace kernelserve::trimul::f32::hopper
