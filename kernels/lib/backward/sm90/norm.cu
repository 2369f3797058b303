// A block is persistent, and takes as many rows at a time as fill its registers. Bulk copies bring
// the next ones into a ring in shared memory, so that memory stays busy while a row is reduced.
#include <algorithm>
#include <bit>

#include "kernels/lib/backward/norm_rows.cuh"
#include "kernels/lib/backward/sm90/norm.h"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/sm90/tma.cuh"

namespace kernelserve::backward::hopper {
namespace {

using gpu::kPack;
using gpu::Pack;

constexpr int kNormStages = 4;  // At most.
constexpr int kNormWarps = norm::kMostThreads / sm90::kWarpSize;
constexpr int kNormRingBytes = 192 << 10;

struct NormArgs {
  NormBackward norm;
  // x, d_out and d_sum.
  const std::byte* sources[3];
  int row_bytes[3];  // 0 if it is absent.
  int offsets[3];    // In a stage.
  int stage_bytes, stages;
  int lanes, lanes_log2;  // That share a row.
  float inverse_width;
};

// Sums over the threads that share a row, with no loop. Every thread of the block must call.
__device__ __forceinline__ float2 SumOverRow(float2 value, int lanes, float2* of_warps) {
  const auto over_lanes = [&](int count, int most) {
#pragma unroll
    for (int distance = 1; distance < most; distance *= 2) {
      const float2 other = {__shfl_xor_sync(~0U, value.x, distance),
                            __shfl_xor_sync(~0U, value.y, distance)};
      if (distance < count) value = {value.x + other.x, value.y + other.y};
    }
  };
  over_lanes(lanes, sm90::kWarpSize);
  const int warps = lanes / sm90::kWarpSize;
  if (warps <= 1) return value;
  const int warp = threadIdx.x / sm90::kWarpSize;
  if (sm90::LaneIndex() == 0) of_warps[warp] = value;
  __syncthreads();
  value = of_warps[warp ^ (threadIdx.x & (warps - 1))];
  over_lanes(warps, kNormWarps);
  return value;
}

// x, d_sum and dx have the first dtype.
template <DType kX, DType kDOut>
__global__ void __launch_bounds__(norm::kMostThreads, 1)
    NormRowGradients(const __grid_constant__ NormArgs args) {
  __shared__ sm90::Barrier full[kNormStages];
  __shared__ float2 of_warps[2][kNormWarps];
  __shared__ __align__(
      16) float zeros[kPack];  // What is read past a row's end, and past the last row.
  std::byte* const ring = gpu::DynamicShared<std::byte>();
  const NormBackward& p = args.norm;
  const auto width = static_cast<int>(p.x.width());
  const int64_t rows = p.x.lines.sizes[3];
  const int slots = norm::kMostThreads >> args.lanes_log2;
  const int slot = threadIdx.x >> args.lanes_log2;
  const int64_t stride = int64_t{gridDim.x} * slots;
  const auto column = [&](int pack) {
    return static_cast<int>((threadIdx.x & (args.lanes - 1)) + pack * args.lanes) * kPack;
  };
  const auto load = [&](int64_t first, int stage) {
    if (threadIdx.x != 0 || first >= rows) return;
    const auto count = static_cast<int>(min(rows - first, int64_t{slots}));
    full[stage].ArriveExpecting(count *
                                (args.row_bytes[0] + args.row_bytes[1] + args.row_bytes[2]));
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (args.row_bytes[i] == 0) continue;
      sm90::BulkLoad(sm90::SharedAddress(ring) + stage * args.stage_bytes + args.offsets[i],
                     args.sources[i] + first * args.row_bytes[i], count * args.row_bytes[i],
                     full[stage], sm90::L2Hint::kEvictFirst);
    }
  };
  if (threadIdx.x == 0) {
    for (sm90::Barrier& barrier : full) barrier.Init(1);
    sm90::FenceBarrierInit();
    for (float& zero : zeros) zero = 0;
  }
  __syncthreads();
  gpu::PdlBegin();
  for (int stage = 0; stage < args.stages; ++stage)
    load(blockIdx.x * slots + stage * stride, stage);
  Pack weights[norm::kPacks];
#pragma unroll
  for (int pack = 0; pack < norm::kPacks; ++pack) {
    weights[pack] = norm::Weights(p, column(pack), column(pack) < width ? kPack : 0);
  }

  Pack d_weight[norm::kPacks] = {};
  Pack d_bias[norm::kPacks] = {};
  int64_t dx_at = p.dx.At(blockIdx.x * slots + slot, 0);
  int stage = 0;
  uint32_t parity = 0;
  for (int64_t first = blockIdx.x * slots; first < rows; first += stride) {
    const int present = first + slot < rows ? width : 0;
    const auto exists = [&](int pack) { return column(pack) < present; };
    const auto staged = [&](int source, DType dtype, int pack) {
      const int at = stage * args.stage_bytes + args.offsets[source] +
                     (slot * width + column(pack)) * (dtype == DType::kF32 ? 4 : 2);
      const void* from = exists(pack) ? static_cast<const void*>(ring + at) : zeros;
      return gpu::DecodePack(gpu::FetchWholePack(from, dtype, 0), dtype);
    };
    // As accurate as a division, which has branches.
    const auto mean = [&](float sum) {
      const float rough = sum * args.inverse_width;
      return fmaf(fmaf(-rough, static_cast<float>(width), sum), args.inverse_width, rough);
    };
    full[stage].Wait(parity);
    Pack x[norm::kPacks];
    Pack d_out[norm::kPacks];
    Pack g[norm::kPacks];
    float2 sums = {};
#pragma unroll
    for (int pack = 0; pack < norm::kPacks; ++pack) {
      x[pack] = staged(0, kX, pack);
      d_out[pack] = staged(1, kDOut, pack);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        g[pack].values[i] = d_out[pack].values[i] * weights[pack].values[i];
        sums = {sums.x + x[pack].values[i], sums.y + g[pack].values[i]};
      }
    }
    sums = p.centered ? SumOverRow(sums, args.lanes, of_warps[0]) : float2{};
    const float mean_g = mean(sums.y);
    float2 moments = {};
#pragma unroll
    for (int pack = 0; pack < norm::kPacks; ++pack) {
      const float center = exists(pack) ? mean(sums.x) : 0;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float centered = x[pack].values[i] -= center;
        moments = {fmaf(centered, centered, moments.x),
                   fmaf(centered, g[pack].values[i], moments.y)};
      }
    }
    moments = SumOverRow(moments, args.lanes, of_warps[1]);
    const float rstd = present > 0 ? __frsqrt_rn(mean(moments.x) + p.eps) : 0;
    const float slope = mean(moments.y) * rstd;
#pragma unroll
    for (int pack = 0; pack < norm::kPacks; ++pack) {
      Pack dx = p.d_sum.present() ? staged(2, kX, pack) : Pack{};
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float normal = x[pack].values[i] * rstd;
        dx.values[i] += rstd * fmaf(-normal, slope, g[pack].values[i] - mean_g);
        d_weight[pack].values[i] += d_out[pack].values[i] * normal;
        d_bias[pack].values[i] += d_out[pack].values[i];
      }
      if (exists(pack)) gpu::StoreWholePack(p.dx.tensor.data, kX, dx_at + column(pack), dx);
    }
    dx_at += stride * width;
    __syncthreads();
    load(first + args.stages * stride, stage);
    if (++stage == args.stages) {
      stage = 0;
      parity ^= 1;
    }
  }
#pragma unroll
  for (int pack = 0; pack < norm::kPacks; ++pack) {
    const int count = column(pack) < width ? kPack : 0;
    norm::StoreSums(p.d_weight, blockIdx.x, column(pack), count, args.lanes, d_weight[pack]);
    norm::StoreSums(p.d_bias, blockIdx.x, column(pack), count, args.lanes, d_bias[pack]);
  }
}

using NormKernel = void (*)(NormArgs);

NormKernel KernelFor(const NormBackward& norm) {
  using enum DType;
  const DType x = norm.x.tensor.dtype;
  const DType d_out = norm.d_out.tensor.dtype;
  if (norm.dx.tensor.dtype != x || (norm.d_sum.present() && norm.d_sum.tensor.dtype != x)) {
    return nullptr;
  }
  if (x == kBF16 && d_out == kF32) return NormRowGradients<kBF16, kF32>;
  if (x != d_out) return nullptr;
  if (x == kF32) return NormRowGradients<kF32, kF32>;
  return x == kF16 ? NormRowGradients<kF16, kF16> : NormRowGradients<kBF16, kBF16>;
}

constexpr int kPartWarps = 32;

// Even blocks sum the weight's parts, and odd ones the bias's, for 32 columns each.
__global__ void __launch_bounds__(kPartWarps* sm90::kWarpSize)
    SumNormParts(const SumRows of_weight, const SumRows of_bias) {
  __shared__ float of_warps[kPartWarps][sm90::kWarpSize];
  gpu::PdlBegin();
  const SumRows p = blockIdx.x % 2 == 0 ? of_weight : of_bias;
  if (!p.out.present()) return;
  const int column = blockIdx.x / 2 * sm90::kWarpSize + sm90::LaneIndex();
  const int warp = threadIdx.x / sm90::kWarpSize;
  const int64_t parts = column < p.in.width() ? p.in.lines.sizes[3] : 0;
  float sum = 0;
#pragma unroll 8
  for (int part = warp; part < parts; part += kPartWarps) {
    sum += static_cast<const float*>(p.in.tensor.data)[p.in.At(part, column)];
  }
  of_warps[warp][sm90::LaneIndex()] = sum;
  __syncthreads();
  if (warp != 0 || parts == 0) return;
#pragma unroll
  for (int other = 1; other < kPartWarps; ++other) sum += of_warps[other][sm90::LaneIndex()];
  float& out = static_cast<float*>(p.out.tensor.data)[p.out.At(0, column)];
  out = p.accumulate ? out + sum : sum;
}

}  // namespace

Status SumParts(const SumRows& first, const SumRows& second, Stream* stream) {
  if (!first.out.present() && !second.out.present()) return {};
  return gpu::Launch(
      SumNormParts,
      {.blocks = 2 * CeilDiv(std::max(first.out.width(), second.out.width()), sm90::kWarpSize),
       .threads = kPartWarps * sm90::kWarpSize,
       .pdl = true},
      stream, first, second);
}

bool NormGradients(Sequence& s, const NormBackward& norm, bool accumulate) {
  const int64_t width = norm.x.width();
  const auto suits = [&](const Tensor& tensor) {
    return !tensor.present() || (tensor.strides[3] == width && tensor.first % kPack == 0);
  };
  const Tensor sources[] = {norm.x, norm.d_out, norm.d_sum};
  const NormKernel kernel = KernelFor(norm);
  if (kernel == nullptr || width % kPack != 0 || width > NormBackward::kWidestInOnePass ||
      !suits(norm.dx) || !std::ranges::all_of(sources, suits)) {
    return false;
  }
  NormArgs args = {.norm = norm, .inverse_width = 1 / static_cast<float>(width)};
  args.lanes = static_cast<int>(std::bit_ceil<uint64_t>(CeilDiv(width, norm::kPacks * kPack)));
  args.lanes_log2 = std::countr_zero(static_cast<uint32_t>(args.lanes));
  const int slots = norm::kMostThreads / args.lanes;
  for (int i = 0; i < 3; ++i) {
    if (!sources[i].present()) continue;
    args.sources[i] = sources[i].data<std::byte>();
    args.row_bytes[i] = static_cast<int>(width * SizeOf(sources[i].tensor.dtype));
    args.offsets[i] = args.stage_bytes;
    args.stage_bytes += slots * args.row_bytes[i];
  }
  args.stages = std::min(kNormStages, kNormRingBytes / args.stage_bytes);
  const int64_t blocks = std::min(CeilDiv(norm.x.rows(), slots), s.processors());
  for (Tensor* sums : {&args.norm.d_weight, &args.norm.d_bias}) {
    if (sums->present()) *sums = s.Matrix(DType::kF32, blocks, width);
  }
  const double elements = static_cast<double>(norm.x.rows()) * static_cast<double>(width);
  s.Launch({.bytes = 12 * elements}, [&](Stream* stream) -> Status {
    KS_RETURN_IF_ERROR(gpu::Launch(kernel,
                                   {.blocks = blocks,
                                    .threads = norm::kMostThreads,
                                    .shared_bytes = args.stages * args.stage_bytes,
                                    .pdl = true},
                                   stream, args));
    return SumParts({norm.d_weight, args.norm.d_weight, accumulate},
                    {norm.d_bias, args.norm.d_bias, accumulate}, stream);
  });
  return true;
}

}  // namespace kernelserve::backward::hopper
