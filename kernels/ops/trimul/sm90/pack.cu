// Builds the packed weights that packed.h describes.

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/lib/sm90/tile.cuh"
#include "kernels/ops/trimul/raw_weights.cuh"
#include "kernels/ops/trimul/sm90/packed.h"

namespace kernelserve::trimul {
namespace {

using sm90::kWarpSize;

struct PackArgs {
  RawWeights sources;
  PackedLayout layout;
  int x_element_bytes;
  int out_run;   // The `run` of MemoryColumn for the output,
  int gate_run;  // and for the output gate, which follows what it multiplies.
  std::byte* packed;

  __device__ Tables& tables() const {
    return *reinterpret_cast<Tables*>(packed + layout.tables_offset());
  }
};

// The run under which MemoryColumn changes nothing.
constexpr int kFragmentRun = 2;

// What a row of the packed input matrix is made from.
struct InputRow {
  int weight;  // An Input; its bias is the next one.
  int channel;
  int side;  // 0 or 1 for a row of a projection, -1 for a gate's.
  bool present;
};

__device__ InputRow LocateInputRow(const PackArgs& args, int packed_row) {
  const PackedLayout& layout = args.layout;
  const int chunk = packed_row / kChunkRows;
  if (chunk >= layout.gate_chunk()) {
    const int channel = MemoryColumn(packed_row - layout.gate_chunk() * kChunkRows, args.gate_run);
    return {kOutGateWeight, channel, -1, channel < layout.gate_width};
  }
  const int side = chunk / layout.side_chunks();
  const int channel = chunk % layout.side_chunks() * kSideChannels + packed_row % kSideChannels;
  if (packed_row % kChunkRows < kSideChannels) {
    return {side == 0 ? kLeftProjWeight : kRightProjWeight, channel, side, true};
  }
  return {side == 0 ? kLeftGateWeight : kRightGateWeight, channel, -1, true};
}

// The least e with bound < 2^e. NaN and Inf need no scale: they spread anyway.
__device__ int BoundExponent(float bound) {
  // Far above the weights whose squares underflow, for which `bound` is too low.
  constexpr int kLeast = -40;
  return isfinite(bound) ? max(ilogbf(bound), kLeast) + 1 : 0;
}

__device__ void StoreWeight(std::byte* chunk, int row, int column, float value) {
  const int within = column % kStageColumns;
  std::byte* piece =
      chunk + column / kStageColumns * kStageBytes + sm90::SwizzledOffset(row, within / 8);
  reinterpret_cast<gpu::Half*>(piece)[within % 8] = gpu::FromFloat<gpu::Half>(value);
}

// W * (gamma * z + beta) + b is (W * gamma) * z + (W * beta + b). Everything is also halved,
// because p * sigmoid(g) is computed as p/2 * (1 + tanh(g/2)).
__device__ void PackInputRow(const PackArgs& args, int packed_row) {
  const RawWeights& source = args.sources;
  const InputRow row = LocateInputRow(args, packed_row);
  const int d = args.layout.d;
  const auto weight = [&](int k) {
    return row.present ? source(row.weight, row.channel * d + k) : 0;
  };
  float squares = 0;
  float shift = 0;
  for (int k = sm90::LaneIndex(); k < d; k += kWarpSize) {
    const float folded = weight(k) * source(kNormWeight, k);
    squares += folded * folded;
    shift += weight(k) * source(kNormBias, k);
  }
  squares = gpu::LaneSum<kWarpSize>(squares);
  shift = gpu::LaneSum<kWarpSize>(shift) + (row.present ? source(row.weight + 1, row.channel) : 0);

  int exponent = -1;
  if (row.side >= 0) {
    // A normalised row has length at most sqrt(D), which bounds any projection of it.
    const int bound = BoundExponent(sqrtf(squares) * sqrtf(static_cast<float>(d)) + fabsf(shift));
    exponent += kOperandExponent - bound;
    if (sm90::LaneIndex() == 0)
      args.tables().bound[row.side][row.channel] = static_cast<int16_t>(bound);
  }
  std::byte* chunk = args.packed + args.layout.input_offset(packed_row / kChunkRows);
  for (int column = sm90::LaneIndex(); column < d; column += kWarpSize) {
    const int k = NormalizedColumn(column, args.x_element_bytes);
    StoreWeight(chunk, packed_row % kChunkRows, column,
                ldexpf(weight(k) * source(kNormWeight, k), exponent));
  }
  if (sm90::LaneIndex() == 0)
    args.tables().input_bias[TableSlot(packed_row)] = ldexpf(shift, exponent);
}

__device__ void PackOutputRow(const PackArgs& args, int packed_row) {
  const int h = args.layout.h;
  const int channel = MemoryColumn(packed_row, args.out_run);
  const bool present = channel < args.layout.d;
  std::byte* chunk = args.packed + args.layout.output_offset(packed_row / kChunkRows);
  for (int k = sm90::LaneIndex(); k < h; k += kWarpSize) {
    StoreWeight(chunk, packed_row % kChunkRows, k,
                present ? args.sources(kToOutWeight, channel * h + k) : 0);
  }
  if (sm90::LaneIndex() == 0) {
    args.tables().output_bias[TableSlot(packed_row)] =
        present ? args.sources(kToOutBias, channel) : 0;
  }
}

// A warp for each packed row.
__global__ void PackRows(const __grid_constant__ PackArgs args) {
  const auto row = static_cast<int>(gpu::GlobalThread() / kWarpSize);
  const int input_rows = args.layout.input_chunks() * kChunkRows;
  if (row < input_rows) {
    PackInputRow(args, row);
  } else {
    PackOutputRow(args, row - input_rows);
  }
}

// One warp, after PackRows.
__global__ void PackChannels(const __grid_constant__ PackArgs args) {
  Tables& tables = args.tables();
  int largest = INT_MIN;
  for (int c = sm90::LaneIndex(); c < args.layout.h; c += kWarpSize) {
    tables.norm_weight[TableSlot(c)] = args.sources(kToOutNormWeight, c);
    tables.norm_bias[TableSlot(c)] = args.sources(kToOutNormBias, c);
    largest = max(largest, tables.bound[0][c] + tables.bound[1][c]);
  }
  largest = __reduce_max_sync(~0U, largest);
  if (sm90::LaneIndex() != 0) return;
  tables.product_bound = largest;
  tables.precise_gates = false;
}

constexpr int kSigmoidThreads = kWarpSize * kWarpSize;

// A block for each side, after PackChannels.
//
// Weigh each channel by the bound on its sums. The weighted mean of a side's logits is then the
// logit of the mean row, and a normalised x has a length of at most sqrt(D). So the weights alone
// say how far the channels that matter can close together, whatever x is.
__global__ void __launch_bounds__(kSigmoidThreads)
    ChooseSigmoid(const __grid_constant__ PackArgs args) {
  constexpr float kLowestLogit = -6.5F;  // There, the fast sigmoid is right to 0.3%.
  constexpr int kMostParts = kSigmoidThreads * gpu::kPack / kStageColumns;
  __shared__ float part_rows[kSigmoidThreads * gpu::kPack];
  __shared__ float2 part_sums[kMostParts];
  __shared__ float by_warp[kWarpSize];
  const RawWeights& source = args.sources;
  Tables& tables = args.tables();
  const int side = blockIdx.x;
  const int gate = side == 0 ? kLeftGateWeight : kRightGateWeight;
  const int d = args.layout.d;
  // The channels are dealt to as many parts as there are threads for, each with 8 of a row's
  // weights.
  const int lanes = d / gpu::kPack;
  const int parts = kSigmoidThreads / lanes;
  if (const int part = threadIdx.x / lanes; part < parts) {
    const int column = threadIdx.x % lanes * gpu::kPack;
    float row[gpu::kPack] = {};
    float2 sums = {};
    for (int c = part; c < args.layout.h; c += parts) {
      const gpu::Pack weights =
          gpu::LoadPack(source.data[gate], source.dtypes[gate], c * d + column, gpu::kPack);
      const float share = ldexpf(1, tables.bound[0][c] + tables.bound[1][c] - tables.product_bound);
      const int chunk = side * args.layout.side_chunks() + c / kSideChannels;
      const int packed_row = chunk * kChunkRows + kSideChannels + c % kSideChannels;
      // Only negative shifts count, so that open gates hide no closed ones.
      const float closing = fminf(2 * tables.input_bias[TableSlot(packed_row)], 0);
      sums.x += share;
      sums.y += share * closing * closing;
#pragma unroll
      for (int i = 0; i < gpu::kPack; ++i) row[i] += share * weights.values[i];
    }
#pragma unroll
    for (int i = 0; i < gpu::kPack; ++i) part_rows[part * d + column + i] = row[i];
    if (column == 0) part_sums[part] = sums;
  }
  __syncthreads();
  float total = 0;
  float mean_weight = 0;
  float closing_squares = 0;
  if (threadIdx.x < d) {
#pragma unroll 8
    for (int part = 0; part < parts; ++part) {
      total += part_sums[part].x;
      closing_squares += part_sums[part].y;
      mean_weight += part_rows[part * d + threadIdx.x];
    }
    mean_weight *= source(kNormWeight, threadIdx.x) / total;
  }
  const float squares = gpu::LaneSum<kWarpSize>(mean_weight * mean_weight);
  if (sm90::LaneIndex() == 0) by_warp[threadIdx.x / kWarpSize] = squares;
  __syncthreads();
  if (threadIdx.x != 0) return;
  float row_squares = 0;
  for (int warp = 0; warp < d / kWarpSize; ++warp) row_squares += by_warp[warp];
  const float lowest = -sqrtf(closing_squares / total) - sqrtf(row_squares * static_cast<float>(d));
  if (lowest < kLowestLogit) tables.precise_gates = true;
}

}  // namespace

Packing MakePacking(const Problem& problem) {
  const Params params = ParamsOf(problem);
  const int out_run = 16 / SizeOf(params.out_dtype);
  const PackArgs planned = {.sources = RawWeights(problem),
                            .layout = PackedLayout(params),
                            .x_element_bytes = SizeOf(params.dtype),
                            .out_run = out_run,
                            .gate_run = params.gate_after ? out_run : kFragmentRun,
                            .packed = nullptr};
  const auto pack = [planned](const LaunchArgs& launch) {
    constexpr int kRowsPerBlock = 8;
    PackArgs args = planned;
    args.sources = planned.sources.Bind(launch);
    args.packed = static_cast<std::byte*>(launch.packed);
    const int rows = (args.layout.input_chunks() + args.layout.output_chunks()) * kChunkRows;
    KS_RETURN_IF_ERROR(gpu::Launch(
        PackRows, {.blocks = rows / kRowsPerBlock, .threads = kRowsPerBlock * kWarpSize},
        launch.stream, args));
    KS_RETURN_IF_ERROR(
        gpu::Launch(PackChannels, {.blocks = 1, .threads = kWarpSize}, launch.stream, args));
    return gpu::Launch(ChooseSigmoid, {.blocks = 2, .threads = kSigmoidThreads}, launch.stream,
                       args);
  };
  return {.inputs = RawWeights::Inputs(),
          .key = StrCat(planned.x_element_bytes, " ", planned.out_run, " ", params.gate_after),
          .bytes = planned.layout.bytes(),
          .pack = pack};
}

}  // namespace kernelserve::trimul
