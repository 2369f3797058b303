#include <type_traits>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/scan.cuh"
#include "kernels/ops/moe/layer.h"

namespace kernelserve::moe {
namespace {

constexpr int kSortThreads = 512;

// The error word is across the bus, so each block reports at most once.
__global__ void CheckIdsKernel(const Params params, const Buffers buffers) {
  __shared__ int reported;
  if (threadIdx.x == 0) reported = 0;
  __syncthreads();
  for (int64_t pair = gpu::GlobalThread(); pair < params.pairs(); pair += gpu::GridThreads()) {
    const int64_t id = LoadIndex(buffers.ids, params.id_dtype, pair);
    const bool valid = id >= 0 && id < params.experts;
    buffers.experts[pair] = static_cast<int32_t>(valid ? id : params.experts);
    if (valid) continue;
    buffers.rows[pair] = kNoRow;
    if (id != kNoExpert && atomicExch(&reported, 1) == 0) {
      gpu::ReportError(buffers.error, kBadId, pair, id);
    }
  }
}

struct PairCounts {
  int64_t earlier;  // Of experts before this one.
  int64_t own;

  __device__ PairCounts operator+(const PairCounts& other) const {
    return {earlier + other.earlier, own + other.own};
  }
};

// A block for each expert reads all pairs. That costs little beside the GEMMs, and needs no
// atomics, whose order would differ from run to run.
__global__ void __launch_bounds__(kSortThreads)
    SortKernel(int64_t pairs, const int32_t* __restrict__ experts, int64_t* __restrict__ sizes,
               int64_t* __restrict__ rows) {
  __shared__ PairCounts sums[kSortThreads];
  const auto expert = static_cast<int32_t>(blockIdx.x);
  PairCounts counts = {};
#pragma unroll 8
  for (int64_t pair = threadIdx.x; pair < pairs; pair += kSortThreads) {
    counts = counts + PairCounts{experts[pair] < expert, experts[pair] == expert};
  }
  gpu::BlockPrefixSums(counts, sums);
  const PairCounts total = sums[kSortThreads - 1];
  if (threadIdx.x == 0) sizes[expert] = total.own;
  if (counts.own == 0) return;
  int64_t row = total.earlier + sums[threadIdx.x].own - counts.own;
#pragma unroll 8
  for (int64_t pair = threadIdx.x; pair < pairs; pair += kSortThreads) {
    if (experts[pair] == expert) rows[pair] = row++;
  }
}

__global__ void ActivateKernel(const Gating g) {
  const int64_t packs = CeilDiv(g.inner, gpu::kPack);
  for (int64_t i = gpu::GlobalThread(); i < g.count * packs; i += gpu::GridThreads()) {
    const int64_t item = i / packs;
    const int64_t row = g.RowOf(item);
    if (row == kNoRow) continue;
    const int64_t column = i % packs * gpu::kPack;
    const int count = gpu::PackCount(g.inner - column);
    const auto load = [&](int64_t first) {
      gpu::Pack pack = gpu::LoadPack(g.gate_up, g.dtype, 2 * row * g.inner + first, count);
      if (g.bias == nullptr) return pack;
      const gpu::Pack bias =
          gpu::LoadPack(g.bias, g.dtype, 2 * g.inner * g.experts[item] + first, count);
#pragma unroll
      for (int v = 0; v < gpu::kPack; ++v) pack.values[v] += bias.values[v];
      return pack;
    };
    const gpu::Pack gate = load(column);
    gpu::Pack up = load(g.inner + column);
#pragma unroll
    for (int v = 0; v < gpu::kPack; ++v) up.values[v] = g.activation(gate.values[v], up.values[v]);
    gpu::StorePack(g.out, g.dtype, row * g.inner + column, count, up);
  }
}

// The kernels below take a vector V of one row in each turn; `width` counts those in a row.

template <typename V>
using ElementOf = std::remove_extent_t<decltype(V::values)>;

template <typename V>
__global__ void ScatterKernel(const Params params, const Buffers buffers, int64_t width) {
  for (int64_t i = gpu::GlobalThread(); i < params.tokens * width; i += gpu::GridThreads()) {
    const V values = static_cast<const V*>(buffers.x)[i];
    const int64_t* rows = buffers.rows + i / width * params.choices;
    V* column = static_cast<V*>(buffers.hidden) + i % width;
#pragma unroll 4
    for (int64_t j = 0; j < params.choices; ++j) {
      if (rows[j] != kNoRow) column[rows[j] * width] = values;
    }
  }
}

template <typename V>
__device__ void AddScaled(const void* matrix, int64_t index, float factor,
                          float (&sums)[V::kSize]) {
  const V addend = static_cast<const V*>(matrix)[index];
#pragma unroll
  for (int v = 0; v < V::kSize; ++v) sums[v] += factor * gpu::ToFloat(addend.values[v]);
}

// With kAddends, it also takes Buffers::down_bias and Buffers::shared.
template <typename V, bool kAddends>
__global__ void CombineKernel(const Params params, const Buffers buffers, int64_t width) {
  for (int64_t i = gpu::GlobalThread(); i < params.tokens * width; i += gpu::GridThreads()) {
    const int64_t first = i / width * params.choices;
    const V* column = static_cast<const V*>(buffers.hidden) + i % width;
    float sums[V::kSize] = {};
    if (kAddends && buffers.shared != nullptr) AddScaled<V>(buffers.shared, i, 1, sums);
#pragma unroll 4
    for (int64_t pair = first; pair < first + params.choices; ++pair) {
      // A pair without a row reads row 0 and drops it, since a branch would hold up later loads.
      const int64_t row = buffers.rows[pair];
      const V result = column[(row == kNoRow ? 0 : row) * width];
      const float weight = gpu::LoadFloat(buffers.weights, params.weight_dtype, pair);
#pragma unroll
      for (int v = 0; v < V::kSize; ++v) {
        const float sum = sums[v] + weight * gpu::ToFloat(result.values[v]);
        sums[v] = row == kNoRow ? sums[v] : sum;
      }
      if (kAddends && buffers.down_bias != nullptr && row != kNoRow) {
        AddScaled<V>(buffers.down_bias, buffers.experts[pair] * width + i % width, weight, sums);
      }
    }
    V out;
#pragma unroll
    for (int v = 0; v < V::kSize; ++v) out.values[v] = gpu::FromFloat<ElementOf<V>>(sums[v]);
    static_cast<V*>(buffers.out)[i] = out;
  }
}

// Launches kernel_for(V{}) over a [rows,columns] matrix, with 16-byte vectors
// where they divide its rows.
template <typename KernelFor>
Status LaunchOverRows(const Params& params, const Buffers& buffers, Stream* stream, int64_t rows,
                      int64_t columns, const KernelFor& kernel_for) {
  return gpu::DispatchFloat(params.dtype, [&]<typename T>() {
    using Wide = gpu::Vector<T>;
    const bool wide = columns % Wide::kSize == 0;
    const int64_t width = wide ? columns / Wide::kSize : columns;
    return gpu::Launch(wide ? kernel_for(Wide{}) : kernel_for(gpu::Vector<T, 1>{}),
                       gpu::StridingGrid(rows * width), stream, params, buffers, width);
  });
}

using RowKernel = void (*)(Params, Buffers, int64_t);

Status Scatter(const Params& params, const Buffers& buffers, const LaunchArgs& args) {
  KS_RETURN_IF_ERROR(SortOnGpu(params, buffers, args));
  return LaunchOverRows(params, buffers, args.stream, params.tokens, params.hidden,
                        []<typename V>(V /*vector*/) -> RowKernel { return ScatterKernel<V>; });
}

Status Activate(const Gating& gating, const LaunchArgs& args) {
  const int64_t packs = gating.count * CeilDiv(gating.inner, gpu::kPack);
  return gpu::Launch(ActivateKernel, gpu::StridingGrid(packs), args.stream, gating);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  const double seconds = GpuStepSeconds(ParamsOf(problem), device);
  return PlanLayer(problem, {Scatter, Activate, CombineOnGpu, seconds}, device, options);
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "moe", "Sorts the tokens by expert, and runs the device's best grouped GEMM twice.",
    PlanPortable);

}  // namespace

Status SortOnGpu(const Params& params, const Buffers& buffers, const LaunchArgs& args) {
  KS_RETURN_IF_ERROR(
      gpu::Launch(CheckIdsKernel, gpu::StridingGrid(params.pairs()), args.stream, params, buffers));
  return gpu::Launch(SortKernel, {params.experts, kSortThreads}, args.stream, params.pairs(),
                     buffers.experts, buffers.sizes, buffers.rows);
}

Status CombineOnGpu(const Params& params, const Buffers& buffers, const LaunchArgs& args) {
  const bool addends = buffers.down_bias != nullptr || buffers.shared != nullptr;
  return LaunchOverRows(params, buffers, args.stream, params.tokens, params.hidden,
                        [=]<typename V>(V /*vector*/) -> RowKernel {
                          return addends ? CombineKernel<V, true> : CombineKernel<V, false>;
                        });
}

double GpuStepSeconds(const Params& params, const DeviceInfo& device) {
  // Sorting, and a token's choices one after another.
  constexpr double kSecondsPerSortedPair = 1e-9;
  constexpr double kSecondsPerChoice = 1e-6;
  return kSecondsPerSortedPair * static_cast<double>(params.pairs()) *
             CeilDiv(params.experts, device.processors) +
         kSecondsPerChoice * static_cast<double>(params.choices);
}

}  // namespace kernelserve::moe
