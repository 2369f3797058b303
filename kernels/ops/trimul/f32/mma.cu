// trimul.sm80_split: precision=exact on the tensor cores, in four launches for each slice.
//
//   ProjectKernel    x to one side's gated projections; it runs for the left and for the right
//   ContractKernel   one GEMM for each channel
//   FinishKernel     the output gate, the output norm and to_out
//
// In the first and last, a block takes 64 pairs at a time through all of their layers. It keeps the
// normalised pairs in its own part of the pipeline's chunk, which it reuses, and so finds in L2.
#ifndef __HIP__

#include "kernels/lib/mma/split_gemm.cuh"
#include "kernels/ops/trimul/f32/tensors.cuh"

namespace kernelserve::trimul::f32 {
namespace {

using gpu::Quad;
using mma::FetchQuad;
using Linear = mma::NarrowSplitGemm;  // Operand a is the weights, and b the pairs.
constexpr int kPairs = Linear::kColumns;

// A block's present pairs.
struct PairTile {
  Linear::Storage gemm;
  int64_t pairs[kPairs];  // Where each lies in x. Those after `count` repeat the last.
  Quad masks[kPairs / 4];
  int count;

  __device__ void Begin(const Tensors& t, const FusedStep& step, int64_t first) {
    __syncthreads();
    const int64_t size = min(step.window.size() - first, min(step.chunk, int64_t{kPairs}));
    if (const int i = threadIdx.x; i < kPairs) {
      pairs[i] = step.window.Pair(first + min(int64_t{i}, size - 1));
      masks[i / 4].values[i % 4] = LoadOr(t.mask, pairs[i], 1);
    }
    if (threadIdx.x == 0) count = static_cast<int>(size);
    __syncthreads();
  }
};

// Calls visit(first) for each of this block's tiles of the window's pairs.
template <typename Visit>
__device__ __forceinline__ void ForEachTile(const FusedStep& step, const Visit& visit) {
  const int64_t size = min(step.chunk, int64_t{kPairs});
  for (int64_t first = blockIdx.x * size; first < step.window.size(); first += gridDim.x * size) {
    visit(first);
  }
}

// LayerNorm of `count` lines into `out`, with four threads to a line. If `gated`, the result is
// multiplied by what `out` held.
template <typename LineAt>
__device__ __forceinline__ void Normalize(const Tensors& t, int weight, int width, int count,
                                          const LineAt& line_at, int64_t stride, float* out,
                                          bool gated) {
  constexpr int kLanes = 4;
  constexpr int kStep = 4 * kLanes;
  constexpr int kInFlight = 4;  // Quads.
  const float* beta = t.inputs[weight + 1];
#pragma unroll 1
  for (int i = threadIdx.x / kLanes; i < kPairs; i += Linear::kThreads / kLanes) {
    const int end = i < count ? width : 0;  // Idle threads still take part in the sums.
    const float* line = line_at(min(i, count - 1));
    // The first pass finds the mean, and the second the variance.
    float mean = 0;
    float moment = 0;
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      mean = moment;
      float sum = 0;
#pragma unroll 1
      for (int first = threadIdx.x % kLanes * 4; first < end; first += kInFlight * kStep) {
        Quad quads[kInFlight];
#pragma unroll
        for (int q = 0; q < kInFlight; ++q) {
          quads[q] = FetchQuad(line, first + q * kStep, width, stride);
        }
#pragma unroll
        for (int n = 0; n < 4 * kInFlight; ++n) {
          const float centred = quads[n / 4].values[n % 4] - mean;
          if (first + n / 4 * kStep + n % 4 < end) sum = fmaf(centred, pass ? centred : 1, sum);
        }
      }
      moment = gpu::LaneSum<kLanes>(sum) / static_cast<float>(width);
    }
    const float scale = 1 / sqrtf(moment + t.p.eps);
    float* normalized = out + int64_t{i} * width;
#pragma unroll 1
    for (int c = threadIdx.x % kLanes * 4; c < end; c += kStep) {
      Quad quad = FetchQuad(line, c, width, stride);
      const Quad gains = FetchQuad(t.inputs[weight], c, width);
      const Quad biases = beta != nullptr ? FetchQuad(beta, c, width) : Quad{};
      const Quad gates = gated ? FetchQuad(normalized, c, width) : Quad{{1, 1, 1, 1}};
#pragma unroll
      for (int v = 0; v < 4; ++v) {
        const float value = (quad.values[v] - mean) * scale * gains.values[v] + biases.values[v];
        quad.values[v] = value * gates.values[v];
      }
      gpu::StoreQuad(out, DType::kF32, int64_t{i} * width + c, width - c, quad);
    }
  }
}

// A GEMM's first 64 lines of weights are channels of the projection, and the rest their gates.
__global__ void __launch_bounds__(Linear::kThreads, Linear::kBlocksPerProcessor)
    ProjectKernel(const __grid_constant__ Tensors t, const __grid_constant__ ProjectStep step) {
  constexpr int kChannels = Linear::kRows / 2;
  constexpr int kRowQuads = kPairs / 4;
  auto& tile = *gpu::DynamicShared<PairTile>();
  float* z = step.z + int64_t{blockIdx.x} * kPairs * t.d;
  ForEachTile(step, [&](int64_t first) {
    tile.Begin(t, step, first);
    const auto pair_at = [&](int i) { return t.inputs[kX] + tile.pairs[i] * t.d; };
    Normalize(t, kNormWeight, t.d, tile.count, pair_at, 1, z, false);
    for (int top = 0; top < t.h; top += kChannels) {
      const auto weights = [&](int line) {
        const float* layer = t.inputs[line < kChannels ? step.weight : step.gate_weight];
        return mma::Lines{layer, t.h, t.d}(top + line % kChannels);
      };
      Linear::Multiply(tile.gemm, weights, mma::Lines{z, tile.count, t.d}, t.d);
      const int q = threadIdx.x % kRowQuads;
      const int rows = 4 * q < tile.count ? min(kChannels, t.h - top) : 0;
#pragma unroll 1
      for (int row = threadIdx.x / kRowQuads; row < rows; row += Linear::kThreads / kRowQuads) {
        const float bias = t.Bias(step.weight, top + row);
        const float gate_bias = t.Bias(step.gate_weight, top + row);
        const Quad logits = tile.gemm.sums[kChannels + row][q];
        const Quad masks = tile.masks[q];
        Quad quad = tile.gemm.sums[row][q];
#pragma unroll
        for (int v = 0; v < 4; ++v) {
          quad.values[v] =
              (quad.values[v] + bias) * GateOf(logits.values[v] + gate_bias) * masks.values[v];
        }
        gpu::StoreQuad(step.out, DType::kF32, (top + row) * step.window.size() + first + 4 * q,
                       tile.count - 4 * q, quad);
      }
    }
  });
}

// Adds the bias, the gate that waits in the output, and the residual.
__device__ __forceinline__ void StoreOutput(const Tensors& t, const PairTile& tile, int channel) {
  constexpr int kInFlight = 8;
  const float bias = t.Bias(kToOutWeight, channel);
#pragma unroll 1
  for (int first = 0; first < tile.count; first += kInFlight) {
    float values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t index = tile.pairs[first + i] * t.d + channel;
      values[i] = tile.gemm.sums[threadIdx.x][first / 4 + i / 4].values[i % 4] + bias;
      values[i] *= t.p.gate_after ? t.out[index] : 1;
      values[i] += t.p.residual ? t.inputs[kX][index] : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < tile.count) t.out[tile.pairs[first + i] * t.d + channel] = values[i];
    }
  }
}

// The gate waits where the values that it multiplies will go: in the output, or in `normalized`.
__global__ void __launch_bounds__(Linear::kThreads, Linear::kBlocksPerProcessor)
    FinishKernel(const __grid_constant__ Tensors t, const __grid_constant__ FinishStep step) {
  auto& tile = *gpu::DynamicShared<PairTile>();
  float* z = step.z + int64_t{blockIdx.x} * kPairs * t.d;
  float* normalized = step.normalized + int64_t{blockIdx.x} * kPairs * t.h;
  ForEachTile(step, [&](int64_t first) {
    tile.Begin(t, step, first);
    // The two layers share one copy of the norm's and the GEMM's code.
#pragma unroll 1
    for (int layer = 0; layer < 2; ++layer) {
      const bool is_gate = layer == 0;
      const int weight = is_gate ? kOutGateWeight : kToOutWeight;
      const int k = is_gate ? t.d : t.h;
      const int width = is_gate && !t.p.gate_after ? t.h : t.d;
      float* in = is_gate ? z : normalized;
      const auto line_at = [&](int i) {
        return is_gate ? t.inputs[kX] + tile.pairs[i] * t.d : step.sums + first + i;
      };
      Normalize(t, is_gate ? kNormWeight : kToOutNormWeight, k, tile.count, line_at,
                is_gate ? 1 : step.window.size(), in, !is_gate && !t.p.gate_after);
      for (int top = 0; top < width; top += Linear::kRows) {
        Linear::Multiply(tile.gemm, mma::Lines{t.inputs[weight] + int64_t{top} * k, width - top, k},
                         mma::Lines{in, tile.count, k}, k);
        const int channel = top + threadIdx.x;
        if (channel >= width) continue;
        if (!is_gate) {
          StoreOutput(t, tile, channel);
          continue;
        }
        const float bias = t.Bias(weight, channel);
        float* gates = (t.p.gate_after ? t.out : normalized) + channel;
        Linear::ForEachSum(tile.gemm, tile.count, [&](int i, float logit) {
          gates[(t.p.gate_after ? tile.pairs[i] : i) * width] = GateOf(logit + bias);
        });
      }
      __syncthreads();
    }
  });
}

// The step's columns are the GEMM's operand a, so that a warp writes along a row.
template <typename Gemm>
struct Transposed {
  static constexpr int kRows = Gemm::kColumns;
  static constexpr int kColumns = Gemm::kRows;
};

template <typename Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, Gemm::kBlocksPerProcessor)
    ContractKernel(const __grid_constant__ GemmStep step) {
  auto& storage = *gpu::DynamicShared<typename Gemm::Storage>();
  const TilePlace place = PlaceOf<Transposed<Gemm>>(step, blockIdx.x);
  const auto k = static_cast<int>(step.k);
  const auto lines = [&](const Operand& operand, int64_t first, int64_t count) {
    return mma::Lines{static_cast<const float*>(operand.array.data) + first, count, k};
  };
  const int64_t column = place.column + threadIdx.x;
  const auto rows = static_cast<int>(column < step.n ? step.m - place.row : 0);
  float* out = static_cast<float*>(step.out) + step.RowStart(place.batch, place.row) + column;
  Gemm::Multiply(storage, lines(step.b, place.b_first, step.n - place.column),
                 lines(step.a, place.a_first, step.m - place.row), k);
  Gemm::ForEachSum(storage, rows, [&](int row, float sum) { out[row * step.out_stride] = sum; });
}

template <typename Gemm>
class SplitLauncher {
 public:
  using Fuses = std::true_type;

  SplitLauncher(const Tensors& tensors, Stream* stream) : tensors_(tensors), stream_(stream) {}

  Status Launch(const ProjectStep& step) const {
    return gpu::Launch(ProjectKernel, GridOf(step), stream_, tensors_, step);
  }
  Status Launch(const FinishStep& step) const {
    return gpu::Launch(FinishKernel, GridOf(step), stream_, tensors_, step);
  }
  Status Launch(const GemmStep& step) const {
    const gpu::Grid grid = {BlocksOf<Transposed<Gemm>>(step), Gemm::kThreads,
                            sizeof(typename Gemm::Storage)};
    return gpu::Launch(ContractKernel<Gemm>, grid, stream_, step);
  }

 private:
  static gpu::Grid GridOf(const FusedStep& step) {
    const int64_t blocks = std::min(step.chunk / kPairs, CeilDiv(step.window.size(), kPairs));
    return {std::max<int64_t>(blocks, 1), Linear::kThreads, sizeof(PairTile)};
  }

  const Tensors& tensors_;
  Stream* stream_;
};

template <typename Gemm>
double ContractTiles(const Params& p) {
  return static_cast<double>(p.batch * p.h) *
         static_cast<double>(CeilDiv(p.n, Gemm::kRows) * CeilDiv(p.n, Gemm::kColumns));
}

template <typename Gemm>
Plan PlanWith(const Problem& problem, const Pipeline& pipeline, const DeviceInfo& device) {
  constexpr double kStepSeconds = 2e-5;
  const Params p = ParamsOf(problem);
  const auto pair_tiles = static_cast<double>(CeilDiv(p.batch * p.n * p.n, kPairs));
  const auto linear = [&](int64_t width, int64_t k) {
    return static_cast<double>(CeilDiv(width, Linear::kRows)) *
           Linear::Seconds(pair_tiles, k, device.processors, device);
  };
  const double whole = 2 * linear(2 * p.h, p.d) + linear(p.gate_after ? p.d : p.h, p.d) +
                       linear(p.d, p.h) +
                       Gemm::Seconds(ContractTiles<Gemm>(p), p.n, device.processors, device);
  return {
      .workspace_bytes = pipeline.workspace_bytes(),
      .estimated_seconds =
          whole * pipeline.cost().flops / problem.cost.flops + kStepSeconds * pipeline.step_count(),
      .launch = LaunchWith<SplitLauncher<Gemm>>(problem, pipeline),
  };
}

Result<Plan> PlanSplit(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(DeclineAllButExactF32(problem));
  if (p.h == 0 || std::max(p.d, p.h) > mma::kMaxDepth)
    return Decline("it needs D and H from 1 to 2^30");
  if (ContractTiles<Linear>(p) > mma::kMaxTiles) return Decline("it takes at most 2^22 tiles");
  const int64_t chunk = int64_t{kPairs} * Linear::kBlocksPerProcessor * device.processors;
  KS_ASSIGN_OR_RETURN(const Pipeline pipeline,
                      Pipeline::Make(problem, options.workspace_limit, chunk));
  return gpu::ChooseTile<mma::WideSplitGemm, mma::NarrowSplitGemm>(
      options, [&]<typename Gemm>() { return PlanWith<Gemm>(problem, pipeline, device); });
}

const bool kRegistered =
    mma::RegisterSplit({.op = "trimul",
                        .doc = "precision=exact, with f32 as three bf16 terms.",
                        .configs = mma::SplitGemmNames()},
                       PlanSplit);

}  // namespace
}  // namespace kernelserve::trimul::f32

#endif
