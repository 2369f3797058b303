// moe.gemv: a layer for a few tokens, in two launches. Few tokens seldom share an expert, so
// nothing is sorted, and each choice streams its expert's weights by itself. The first launch makes
// the activations. The second projects them down, and adds up each token's choices in a fixed
// order.
#include <algorithm>

#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/quantized/lane_products.cuh"
#include "kernels/lib/quantized/schema.h"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/moe/op.h"

namespace kernelserve::moe::gemv {
namespace {

using quantized::kColumns, quantized::kLanes, quantized::kRunLength, quantized::kRunPacks;

constexpr int kMaxTokens = 16;
constexpr int kMaxChoices = 64;
// In the first launch, a group of lanes takes the gate and the up projection of two channels.
constexpr int kChannels = kColumns / 2;
constexpr int kGateUpGroups = 4;
constexpr int kBlockChannels = kGateUpGroups * kChannels;
// In the second, a block takes kColumns values of one token, and its groups share out the choices.
constexpr int kMaxDownGroups = 10;

// A row of 16-bit weights, in the form of a quantized::StoredRow.
template <typename T>
struct FloatingRow {
  struct Run {
    static constexpr float kGain = 1;
    gpu::PackBits bits[kRunPacks];

    __device__ float scale() const { return 1; }
    __device__ gpu::Pack Decode(int pack) const {
      return gpu::DecodePack(bits[pack], gpu::kDTypeOf<T>);
    }
  };

  const T* values;

  __device__ static FloatingRow Of(const quantized::Weights& w, int64_t matrix, int64_t row) {
    return {reinterpret_cast<const T*>(w.values) + (matrix * w.rows + row) * w.k};
  }

  __device__ Run Fetch(int64_t run) const {
    Run fetched;
#pragma unroll
    for (int i = 0; i < kRunPacks; ++i) {
      fetched.bits[i] =
          gpu::FetchWholePack(values, gpu::kDTypeOf<T>, run * kRunLength + i * gpu::kPack);
    }
    return fetched;
  }
};

struct Linear {
  quantized::Weights w;  // Without scales they are floating.
  const void* bias;
};

// The routed experts, or the shared one.
struct Experts {
  Linear gate_up;
  Linear down;
  void* activations;  // A row for each pair, or for each token.

  KS_HOST_DEVICE int64_t inner() const { return down.w.k; }
};

struct Layer {
  Params params;
  Activation activation;
  Experts routed;
  Experts shared;  // Its inner size is 0 if there is none.
  const void* x;
  const void* ids;
  const void* weights;
  void* out;
  ErrorWord* error;

  KS_HOST_DEVICE int64_t routed_blocks() const {
    return params.pairs() * routed.inner() / kBlockChannels;
  }
  // A token's choices, and then the shared expert.
  KS_HOST_DEVICE int64_t terms() const { return params.choices + (shared.inner() > 0 ? 1 : 0); }
  __device__ bool Holds(int64_t id) const { return id >= 0 && id < params.experts; }
};

// This lane's share of some rows of an expert's linear layer, on x. The first lane has the bias.
template <typename T>
__device__ __forceinline__ void Project(const Linear& linear, int64_t expert,
                                        const int64_t (&rows)[kColumns], const T* x,
                                        float (&sums)[1][kColumns]) {
  const quantized::Weights& w = linear.w;
  const bool adds_bias = linear.bias != nullptr && threadIdx.x % kLanes == 0;
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    sums[0][j] =
        adds_bias ? gpu::ToFloat(static_cast<const T*>(linear.bias)[expert * w.rows + rows[j]]) : 0;
  }
  const auto load_x = [&](int /*row*/, int64_t first) {
    return gpu::DecodePack(gpu::FetchWholePack(x, gpu::kDTypeOf<T>, first), gpu::kDTypeOf<T>);
  };
  const auto multiply = [&]<typename Row>(Row /*kind*/) {
    Row columns[kColumns];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) columns[j] = Row::Of(w, expert, rows[j]);
    quantized::AddLaneProducts(load_x, columns, w.k, sums);
  };
  if (w.scales == nullptr) {
    multiply(FloatingRow<T>());
  } else if (w.format == quantized::Format::kFp8) {
    multiply(quantized::StoredRow<quantized::Format::kFp8>());
  } else {
    multiply(quantized::StoredRow<quantized::Format::kMxfp4>());
  }
}

template <typename T>
__global__ void __launch_bounds__(kGateUpGroups* kLanes)
    GateUpKernel(const __grid_constant__ Layer layer) {
  gpu::PdlBegin();
  const Params& p = layer.params;
  const bool is_routed = blockIdx.x < layer.routed_blocks();
  const Experts& experts = is_routed ? layer.routed : layer.shared;
  const int64_t inner = experts.inner();
  const int64_t first = (blockIdx.x - (is_routed ? 0 : layer.routed_blocks())) * kBlockChannels +
                        threadIdx.x / kLanes * kChannels;
  const int64_t row = first / inner;
  const int64_t channel = first % inner;
  const int64_t id = is_routed ? LoadIndex(layer.ids, p.id_dtype, row) : 0;
  if (!layer.Holds(id)) {
    if (id != kNoExpert && channel == 0 && threadIdx.x == 0) {
      gpu::ReportError(layer.error, kBadId, row, id);
    }
    return;
  }
  const T* const x =
      static_cast<const T*>(layer.x) + (is_routed ? row / p.choices : row) * p.hidden;
  const int64_t rows[kColumns] = {channel, channel + 1, inner + channel, inner + channel + 1};
  float sums[1][kColumns];
  Project(experts.gate_up, id, rows, x, sums);
#pragma unroll
  for (int j = 0; j < kChannels; ++j) {
    const float gate = gpu::LaneSum<kLanes>(sums[0][j]);
    const float up = gpu::LaneSum<kLanes>(sums[0][kChannels + j]);
    if (threadIdx.x % kLanes != 0) continue;
    static_cast<T*>(experts.activations)[first + j] = gpu::FromFloat<T>(layer.activation(gate, up));
  }
}

template <typename T>
__global__ void __launch_bounds__(kMaxDownGroups* kLanes)
    DownKernel(const __grid_constant__ Layer layer) {
  __shared__ float by_group[kMaxDownGroups][kColumns];
  gpu::PdlBegin();
  const Params& p = layer.params;
  const int groups = static_cast<int>(blockDim.x) / kLanes;
  const int group = static_cast<int>(threadIdx.x) / kLanes;
  const int64_t first = int64_t{blockIdx.x} * kColumns;
  const int64_t token = first / p.hidden;
  const int64_t column = first % p.hidden;
  const int64_t rows[kColumns] = {column, column + 1, column + 2, column + 3};
  float totals[kColumns] = {};
#pragma unroll 1
  for (int64_t term = group; term < layer.terms(); term += groups) {
    const bool is_routed = term < p.choices;
    const Experts& experts = is_routed ? layer.routed : layer.shared;
    const int64_t row = is_routed ? token * p.choices + term : token;
    const int64_t id = is_routed ? LoadIndex(layer.ids, p.id_dtype, row) : 0;
    if (!layer.Holds(id)) continue;
    const float weight = is_routed ? gpu::LoadFloat(layer.weights, p.weight_dtype, row) : 1;
    float sums[1][kColumns];
    Project(experts.down, id, rows,
            static_cast<const T*>(experts.activations) + row * experts.inner(), sums);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) totals[j] += weight * sums[0][j];
  }
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    const float total = gpu::LaneSum<kLanes>(totals[j]);
    if (threadIdx.x % kLanes == 0) by_group[group][j] = total;
  }
  __syncthreads();
  if (threadIdx.x >= kColumns) return;
  float total = 0;
  for (int i = 0; i < groups; ++i) total += by_group[i][threadIdx.x];
  static_cast<T*>(layer.out)[first + threadIdx.x] = gpu::FromFloat<T>(total);
}

Status CheckTaken(const Problem& problem, const Params& p) {
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (p.tokens > kMaxTokens || p.choices > kMaxChoices) {
    return Decline("it takes at most ", kMaxTokens, " tokens of ", kMaxChoices, " choices");
  }
  if (quantized::RoundsActivations(problem)) return Decline("it does not round to FP8");
  for (const auto& [weights, scale] : kMatrices) {
    if (!problem.has_input(weights)) continue;
    if (IsMxfp8(problem, weights, scale)) return Decline("it takes no MXFP8 weights");
    constexpr int64_t kMaxDepth = 1 << 20;  // Which bounds the grids.
    const int64_t depth = DepthOf(problem, weights);
    if (depth == 0 || depth > kMaxDepth || depth % kRunLength != 0) {
      return Decline("it needs H, I and S that are multiples of ", kRunLength, ", up to 2^20");
    }
  }
  return {};
}

// Without its pointers. `first` is the place of its gate and up weights in kMatrices.
Experts ShapeOfExperts(const Problem& problem, int first) {
  const auto [gate_up, gate_up_scale] = kMatrices.at(first);
  const auto [down, down_scale] = kMatrices.at(first + 1);
  if (!problem.has_input(down)) return {};
  const auto format = [&](int scale) {
    return quantized::HasFp8(problem, scale) ? quantized::Format::kFp8 : quantized::Format::kMxfp4;
  };
  const int64_t hidden = DepthOf(problem, gate_up);
  const int64_t inner = DepthOf(problem, down);
  return {{{format(gate_up_scale), 2 * inner, hidden}}, {{format(down_scale), hidden, inner}}};
}

Layer Bind(Layer layer, const LaunchArgs& args, int64_t shared_at) {
  const std::array linears = {&layer.routed.gate_up, &layer.routed.down, &layer.shared.gate_up,
                              &layer.shared.down};
  for (size_t i = 0; i < linears.size(); ++i) {
    linears[i]->w.values = static_cast<const uint8_t*>(args.inputs[kMatrices[i].first]);
    linears[i]->w.scales = args.inputs[kMatrices[i].second];
  }
  layer.routed.gate_up.bias = args.inputs[kGateUpBias];
  layer.routed.down.bias = args.inputs[kDownBias];
  layer.routed.activations = args.workspace;
  layer.shared.activations = args.workspace_at<void>(shared_at);
  layer.x = args.inputs[kX];
  layer.ids = args.inputs[kIds];
  layer.weights = args.inputs[kWeights];
  layer.out = args.outputs[0];
  layer.error = args.error;
  return layer;
}

Result<Plan> PlanGemv(const Problem& problem, const DeviceInfo& device,
                      const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckTaken(problem, p));
  const Layer shape = {p, ActivationOf(problem), ShapeOfExperts(problem, 0),
                       ShapeOfExperts(problem, 2)};
  const int64_t shared_values = p.tokens * shape.shared.inner();
  BufferLayout layout;
  layout.Add(p.pairs() * p.inner * SizeOf(p.dtype));
  const int64_t shared_at = layout.Add(shared_values * SizeOf(p.dtype));
  const bool pdl = gpu::SupportsPdl(device);
  const gpu::Grid gate_up_grid = {.blocks = shape.routed_blocks() + shared_values / kBlockChannels,
                                  .threads = kGateUpGroups * kLanes,
                                  .pdl = pdl};
  // An even number of groups fills whole waves of 64.
  const int64_t groups = std::clamp<int64_t>(RoundUp(shape.terms(), 2), 2, kMaxDownGroups);
  const gpu::Grid down_grid = {.blocks = p.tokens * p.hidden / kColumns,
                               .threads = static_cast<int>(groups) * kLanes,
                               .pdl = pdl};
  // Each multiply-add reads a weight of at most two bytes.
  const Cost cost = {problem.cost.flops, problem.cost.flops};
  return gpu::Dispatch16Bit(p.dtype, [&]<typename T>() {
    return Plan{
        .workspace_bytes = layout.bytes(),
        .estimated_seconds = EstimateSeconds(cost, device, 0.2),
        .launch = [=](const LaunchArgs& args) -> Status {
          const Layer layer = Bind(shape, args, shared_at);
          KS_RETURN_IF_ERROR(gpu::Launch(GateUpKernel<T>, gate_up_grid, args.stream, layer));
          return gpu::Launch(DownKernel<T>, down_grid, args.stream, layer);
        }};
  });
}

// With many choices among few experts, reading an expert once for all its tokens is cheaper.
int PriorityFor(const Problem& problem, const DeviceInfo& /*device*/) {
  const Params p = ParamsOf(problem);
  return kPortablePriority + (p.tokens == 1 || 2 * p.pairs() <= p.experts ? 1 : -1);
}

const bool kRegistered = RegisterKernel({
    .op = "moe",
    .name = "moe.gemv",
    .doc = "Two launches for a few tokens, in which each choice streams its expert's weights.",
    .backend = gpu::kBackend,
    .priority = kPortablePriority + 1,
    .plan = PlanGemv,
    .priority_for = PriorityFor,
});

}  // namespace
}  // namespace kernelserve::moe::gemv
