// NormBackward on any GPU, in one pass.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/lib/backward/norm_rows.cuh"
#include "kernels/lib/reduce/warp.cuh"

namespace kernelserve::backward::norm {

inline constexpr int kGroup = 32;
inline constexpr int kLeastThreads = 256;

// With g = d_out * weight, dx = rstd * (g - mean_g - normal * slope).
struct alignas(16) Statistics {
  float mean;
  float rstd;
  float mean_g;
  float slope;  // The mean of g * normal.
};

// Sums over the `lanes` neighbouring threads that share a row. Every thread of the block must call.
class RowSum {
 public:
  __device__ explicit RowSum(int lanes) : lanes_(lanes) {}

  __device__ float2 operator()(float2 value) {
    // Taking turns between two arrays saves a second barrier.
    __shared__ float2 of_groups[2][kMostThreads / kGroup];
    for (int distance = min(lanes_, kGroup) / 2; distance > 0; distance /= 2) {
      value.x += gpu::ShuffleXor<kGroup>(value.x, distance);
      value.y += gpu::ShuffleXor<kGroup>(value.y, distance);
    }
    if (lanes_ <= kGroup) return value;
    turn_ ^= 1;
    if (threadIdx.x % kGroup == 0) of_groups[turn_][threadIdx.x / kGroup] = value;
    __syncthreads();
    const float2* groups = &of_groups[turn_][(threadIdx.x & -lanes_) / kGroup];
    value = groups[0];
    for (int i = 1; i < lanes_ / kGroup; ++i) {
      value.x += groups[i].x;
      value.y += groups[i].y;
    }
    return value;
  }

 private:
  int lanes_;
  int turn_ = 0;
};

// for_each(visit) calls visit(x, g) for each of this thread's elements of the row.
template <typename ForEach>
__device__ __forceinline__ Statistics StatisticsOf(const NormBackward& p, RowSum& sum,
                                                   const ForEach& for_each) {
  const auto width = static_cast<float>(p.x.width());
  float2 means = {0, 0};
  if (p.centered) {
    for_each([&](float x, float g) { means = {means.x + x, means.y + g}; });
    means = sum(means);
    means = {means.x / width, means.y / width};
  }
  float2 moments = {0, 0};
  for_each([&](float x, float g) {
    moments = {moments.x + (x - means.x) * (x - means.x), moments.y + (x - means.x) * g};
  });
  moments = sum(moments);
  const float rstd = 1 / sqrtf(moments.x / width + p.eps);
  return {means.x, rstd, means.y, moments.y / width * rstd};
}

// For rows that do not fit in registers. A block takes a row.
__global__ void __launch_bounds__(kMostThreads) NormStatisticsKernel(const NormBackward p) {
  RowSum sum(kMostThreads);
  for (int64_t row = blockIdx.x; row < p.x.rows(); row += gridDim.x) {
    const Statistics statistics = StatisticsOf(p, sum, [&](auto visit) {
      for (int64_t column = threadIdx.x * kPack; column < p.x.width();
           column += kMostThreads * kPack) {
        const int count = gpu::PackCount(p.x.width() - column);
        const Pack x = Load(p.x, row, column, count);
        const Pack d_out = Load(p.d_out, row, column, count);
        const Pack weights = Weights(p, column, count);
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          if (i < count) visit(x.values[i], d_out.values[i] * weights.values[i]);
        }
      }
    });
    if (threadIdx.x == 0) {
      static_cast<Statistics*>(p.statistics.tensor.data)[p.statistics.At(row, 0) / 4] = statistics;
    }
  }
}

// A block takes one part of the rows, and kWidestInOnePass of their columns.
__global__ void __launch_bounds__(kMostThreads)
    NormBackwardKernel(const NormBackward p, int lanes) {
  const int64_t rows = p.x.lines.sizes[3];
  const int64_t part = blockIdx.x % p.parts;
  const int slots = static_cast<int>(blockDim.x) / lanes;
  const int slot = static_cast<int>(threadIdx.x) / lanes;
  const int64_t left =
      blockIdx.x / p.parts * NormBackward::kWidestInOnePass + threadIdx.x % lanes * kPack;
  const auto column = [&](int pack) { return left + pack * lanes * kPack; };
  const auto count = [&](int pack, int64_t row) {
    return row < rows ? gpu::PackCount(p.x.width() - column(pack)) : 0;
  };

  // The next row is on its way while this one is reduced.
  gpu::PackBits next_x[kPacks];
  gpu::PackBits next_d_out[kPacks];
  const auto fetch = [&](int64_t row) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      next_x[pack] = Fetch(p.x, row, column(pack), count(pack, row));
      next_d_out[pack] = Fetch(p.d_out, row, column(pack), count(pack, row));
    }
  };
  Pack d_weight[kPacks] = {};
  Pack d_bias[kPacks] = {};
  RowSum sum(lanes);
  fetch(part * slots + slot);
  for (int64_t row = part * slots + slot; row - slot < rows; row += p.parts * slots) {
    Pack x[kPacks];
    Pack d_out[kPacks];
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      x[pack] = gpu::DecodePack(next_x[pack], p.x.tensor.dtype);
      d_out[pack] = gpu::DecodePack(next_d_out[pack], p.d_out.tensor.dtype);
    }
    fetch(row + p.parts * slots);

    const Statistics s =
        p.statistics.present()
            ? static_cast<const Statistics*>(p.statistics.tensor.data)[p.statistics.At(row, 0) / 4]
            : StatisticsOf(p, sum, [&](auto visit) {
#pragma unroll
                for (int pack = 0; pack < kPacks; ++pack) {
                  const int n = count(pack, row);
                  const Pack weights = Weights(p, column(pack), n);
#pragma unroll
                  for (int i = 0; i < kPack; ++i) {
                    if (i < n) visit(x[pack].values[i], d_out[pack].values[i] * weights.values[i]);
                  }
                }
              });
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int n = count(pack, row);
      if (n == 0) continue;
      Pack dx = Weights(p, column(pack), n);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float normal = (x[pack].values[i] - s.mean) * s.rstd;
        const float d = d_out[pack].values[i];
        dx.values[i] = s.rstd * (d * dx.values[i] - s.mean_g - normal * s.slope);
        d_weight[pack].values[i] += d * normal;
        d_bias[pack].values[i] += d;
      }
      if (p.d_sum.present()) {
        const Pack added = Load(p.d_sum, row, column(pack), n);
#pragma unroll
        for (int i = 0; i < kPack; ++i) dx.values[i] += added.values[i];
      }
      gpu::StorePack(p.dx.tensor.data, p.dx.tensor.dtype, p.dx.At(row, column(pack)), n, dx);
    }
  }
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    StoreSums(p.d_weight, part, column(pack), count(pack, 0), lanes, d_weight[pack]);
    StoreSums(p.d_bias, part, column(pack), count(pack, 0), lanes, d_bias[pack]);
  }
}

inline Status Launch(const NormBackward& p, Stream* stream) {
  if (p.statistics.present()) {
    KS_RETURN_IF_ERROR(gpu::Launch(NormStatisticsKernel,
                                   gpu::StridingGrid(p.x.rows() * kMostThreads, kMostThreads),
                                   stream, p));
  }
  const auto wanted = std::min<uint64_t>(CeilDiv(p.x.width(), kPacks * kPack), kMostThreads);
  const auto lanes = static_cast<int>(std::bit_ceil(wanted));
  const int64_t blocks = p.parts * CeilDiv(p.x.width(), NormBackward::kWidestInOnePass);
  return gpu::Launch(NormBackwardKernel, {blocks, std::max(lanes, kLeastThreads)}, stream, p,
                     lanes);
}

}  // namespace kernelserve::backward::norm
