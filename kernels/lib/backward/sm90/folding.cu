// Splits a LayerNorm in two: x is standardised, and the weight and the bias go into the next layer.
#include "kernels/lib/backward/sm90/pair_kernels.h"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/pair_rows.cuh"

namespace kernelserve::backward::hopper {
namespace {

using gpu::kPack;
using gpu::Pack;

constexpr int kFoldThreads = 256;
constexpr int kRowLanes = kWidth / kPack;
constexpr int kBlockRows = kFoldThreads / kRowLanes;

__device__ int LaneChannel() { return threadIdx.x % kRowLanes * kPack; }

// With `permuted`, channels go to their sm90::ColumnOf. The whole warp must call.
__device__ uint4 RoundedRun(const Pack& pack, bool permuted) {
  uint32_t words[4];
  uint32_t moved[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    moved[i] = words[i] = gpu::Pack2<gpu::BFloat16>(pack.values[2 * i], pack.values[2 * i + 1]);
  }
  attention::fmha::TransposeQuad(moved);
  return permuted ? uint4{moved[0], moved[1], moved[2], moved[3]}
                  : uint4{words[0], words[1], words[2], words[3]};
}

__device__ void StoreRun(void* matrix, int64_t row, uint4 run) {
  static_cast<uint4*>(matrix)[row * kRowLanes + threadIdx.x % kRowLanes] = run;
}

template <typename Term>
__device__ float RowSum(Term term) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += term(i);
  return gpu::LaneSum<kRowLanes>(sum);
}

// What a thread reads of one pair. Padding is zeros.
class HeldPair {
 public:
  __device__ void Fetch(const StandardizeArgs& args, uint32_t index) {
    const PairGrid& grid = args.grid;
    const uint32_t line = index / static_cast<uint32_t>(grid.padded_columns);
    const uint32_t batch = line / static_cast<uint32_t>(grid.padded_rows);
    const uint32_t row = line - batch * static_cast<uint32_t>(grid.padded_rows);
    const uint32_t column = index - line * static_cast<uint32_t>(grid.padded_columns);
    if (batch >= grid.batch || row >= grid.rows || column >= grid.columns) return;
    const uint32_t i = grid.transposed ? column : row;
    const uint32_t j = grid.transposed ? row : column;
    source_ =
        batch * grid.rows * grid.columns + i * (grid.transposed ? grid.rows : grid.columns) + j;
    const int64_t first = int64_t{source_} * kWidth + LaneChannel();
    x_ = gpu::FetchWholePack(args.x.data, args.x.dtype, first);
    if (args.d_update != nullptr)
      d_out_ = gpu::FetchWholePack(args.d_out.data, args.d_out.dtype, first);
    if (args.dropout.present())
      dropout_at_ = args.dropout.Offset({{0, batch, i, j}}, LaneChannel());
    mask_ =
        args.mask.data != nullptr ? gpu::LoadFloat(args.mask.data, args.mask.dtype, source_) : 1;
  }

  __device__ void Store(const StandardizeArgs& args, uint32_t index) const {
    Pack x = gpu::DecodePack(x_, args.x.dtype);
    const float mean = RowSum([&](int i) { return x.values[i]; }) * (1.0F / kWidth);
#pragma unroll
    for (float& value : x.values) value -= mean;
    const float variance =
        RowSum([&](int i) { return x.values[i] * x.values[i]; }) * (1.0F / kWidth);
    const float rstd = source_ < 0 ? 0 : rsqrtf(variance + args.eps);
#pragma unroll
    for (float& value : x.values) value *= rstd;
    const uint4 standard = RoundedRun(x, true);
    if (LaneChannel() == 0) args.notes[index] = {rstd, mask_, source_};
    const bool exists = index < args.grid.batch * args.grid.padded_rows * args.grid.padded_columns;
    if (!exists) return;
    StoreRun(args.standard, index, standard);
    if (args.d_update == nullptr) return;

    Pack d_out = gpu::DecodePack(d_out_, args.d_out.dtype);
    const TensorRef dropout = args.dropout.tensor;
    if (dropout.data != nullptr && source_ >= 0) {
      if (args.dropout.along == 0) {
        const float factor = gpu::LoadFloat(dropout.data, dropout.dtype, dropout_at_);
#pragma unroll
        for (float& value : d_out.values) value *= factor;
      } else {
        const Pack factors = gpu::DecodePack(
            gpu::FetchWholePack(dropout.data, dropout.dtype, dropout_at_), dropout.dtype);
#pragma unroll
        for (int i = 0; i < kPack; ++i) d_out.values[i] *= factors.values[i];
      }
    }
    gpu::StoreWholePack(args.d_update, DType::kBF16, int64_t{index} * kWidth + LaneChannel(),
                        d_out);
  }

 private:
  gpu::PackBits x_ = {};
  gpu::PackBits d_out_ = {};
  int64_t dropout_at_ = 0;
  int source_ = -1;
  float mask_ = 0;
};

constexpr int kHeldPairs = 2;

__global__ void __launch_bounds__(kFoldThreads, 4) StandardizePairs(const StandardizeArgs args) {
  gpu::PdlWait();
  const uint32_t first = blockIdx.x * kHeldPairs * kBlockRows + threadIdx.x / kRowLanes;
  HeldPair pairs[kHeldPairs];
#pragma unroll
  for (int i = 0; i < kHeldPairs; ++i) pairs[i].Fetch(args, first + i * kBlockRows);
#pragma unroll
  for (int i = 0; i < kHeldPairs; ++i) pairs[i].Store(args, first + i * kBlockRows);
}

__global__ void __launch_bounds__(kFoldThreads) FoldNorms(const __grid_constant__ FoldArgs args) {
  gpu::PdlBegin();
  // Threads past the end do the last row again.
  const int index = min(static_cast<int>(gpu::GlobalThread() / kRowLanes), args.rows - 1);
  const FoldedMatrix* m = args.matrices;
  int row = index;
  for (; row >= m->rows; ++m) row -= m->rows;
  const auto load = [](TensorRef from, int64_t first, const Pack& otherwise) {
    if (from.data == nullptr) return otherwise;
    return gpu::DecodePack(gpu::FetchWholePack(from.data, from.dtype, first), from.dtype);
  };
  Pack weights = load(m->weight, int64_t{row} * kWidth + LaneChannel(), {});
  const Pack scales = load(m->norm_weight, LaneChannel(), {{1, 1, 1, 1, 1, 1, 1, 1}});
  const Pack offsets = load(m->norm_bias, LaneChannel(), {});
  float bias = RowSum([&](int i) { return weights.values[i] * offsets.values[i]; });
  if (m->bias.data != nullptr) bias += gpu::LoadFloat(m->bias.data, m->bias.dtype, row);
#pragma unroll
  for (int i = 0; i < kPack; ++i) weights.values[i] *= scales.values[i];
  StoreRun(args.weights, index, RoundedRun(weights, m->permuted));
  if (LaneChannel() == 0) args.biases[index] = bias;
}

constexpr int kUnfoldWarps = 16;

// A block takes one row, and its warps share the parts.
__global__ void __launch_bounds__(kUnfoldWarps* sm90::kWarpSize)
    UnfoldGradients(const __grid_constant__ UnfoldArgs args) {
  __shared__ float4 of_weights[kUnfoldWarps][kWidth / 4];
  __shared__ float of_bias[kUnfoldWarps];
  gpu::PdlBegin();
  const int warp = threadIdx.x / sm90::kWarpSize;
  float4 sums = {};
  float bias_sum = 0;
#pragma unroll 4
  for (int part = warp; part < args.parts; part += kUnfoldWarps) {
    const int row = part * gridDim.x + blockIdx.x;
    const float4 four =
        reinterpret_cast<const float4*>(args.d_weights)[row * (kWidth / 4) + sm90::LaneIndex()];
    sums = {sums.x + four.x, sums.y + four.y, sums.z + four.z, sums.w + four.w};
    if (args.d_biases != nullptr) bias_sum += args.d_biases[row];
  }
  of_weights[warp][sm90::LaneIndex()] = sums;
  if (sm90::LaneIndex() == 0) of_bias[warp] = bias_sum;
  __syncthreads();

  const int channel = threadIdx.x;
  if (channel >= kWidth) return;
  const UnfoldedMatrix& m = args.matrices[blockIdx.x / kWidth];
  const int row = blockIdx.x % kWidth;
  float d_weight = 0;
  float d_bias = 0;
#pragma unroll
  for (int i = 0; i < kUnfoldWarps; ++i) {
    d_weight += (&of_weights[i][0].x)[m.permuted ? sm90::ColumnOf(channel, kPack) : channel];
    d_bias += of_bias[i];
  }
  const auto load = [](TensorRef from, int at) {
    return from.data == nullptr ? 0 : gpu::LoadFloat(from.data, from.dtype, at);
  };
  const float weight = load(m.weight, row * kWidth + channel);
  m.d_weight[row * kWidth + channel] =
      fmaf(d_weight, load(m.norm_weight, channel), d_bias * load(m.norm_bias, channel));
  if (m.d_bias != nullptr && channel == 0) m.d_bias[row] = d_bias;
  m.norm_terms[2 * row * kWidth + channel] = weight * d_weight;
  m.norm_terms[(2 * row + 1) * kWidth + channel] = weight * d_bias;
}

}  // namespace

Status Standardize(const StandardizeArgs& args, Stream* stream) {
  const int64_t blocks = args.grid.tiles() * (kTilePairs / kHeldPairs / kBlockRows);
  return gpu::Launch(StandardizePairs, {.blocks = blocks, .threads = kFoldThreads, .pdl = true},
                     stream, args);
}

Status Fold(const FoldArgs& args, Stream* stream) {
  return gpu::Launch(
      FoldNorms, {.blocks = CeilDiv(args.rows, kBlockRows), .threads = kFoldThreads, .pdl = true},
      stream, args);
}

Status Unfold(const UnfoldArgs& args, Stream* stream) {
  return gpu::Launch(UnfoldGradients,
                     {.blocks = args.matrices[0].rows + args.matrices[1].rows,
                      .threads = kUnfoldWarps * sm90::kWarpSize,
                      .pdl = true},
                     stream, args);
}

}  // namespace kernelserve::backward::hopper
