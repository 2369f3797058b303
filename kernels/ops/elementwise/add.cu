// add on any GPU. Unlike the other elementwise operators, it is compiled for each dtype, and has a
// choice of block shapes.
#include <array>
#include <string>
#include <vector>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/elementwise/exact.h"

namespace kernelserve::elementwise::add {
namespace {

using gpu::Vector;

template <typename T>
__device__ float Add(T a, T b) {
  return gpu::ToFloat(a) + gpu::ToFloat(b);
}

// Tensors of one shape and dtype. A thread loads all its 16-byte vectors before it stores any.
template <typename T, int kVectors>
__global__ void FlatKernel(const T* a, const T* b, T* out, int64_t elements) {
  gpu::PdlBegin();
  using V = Vector<T>;
  const int64_t vectors = elements / V::kSize;
  const int64_t first = int64_t{blockIdx.x} * blockDim.x * kVectors + threadIdx.x;
  V left[kVectors];
  V right[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t index = first + v * blockDim.x;
    if (index >= vectors) break;
    left[v] = reinterpret_cast<const V*>(a)[index];
    right[v] = reinterpret_cast<const V*>(b)[index];
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t index = first + v * blockDim.x;
    if (index >= vectors) break;
    V result;
#pragma unroll
    for (int i = 0; i < V::kSize; ++i) {
      result.values[i] = gpu::FromFloat<T>(Add(left[v].values[i], right[v].values[i]));
    }
    reinterpret_cast<V*>(out)[index] = result;
  }
  const int64_t tail = vectors * V::kSize + gpu::GlobalThread();
  if (tail < elements) out[tail] = gpu::FromFloat<T>(Add(a[tail], b[tail]));
}

template <int kWidth, typename T>
__device__ Vector<T, kWidth> LoadRun(const T* at, int64_t stride) {
  if (stride == 1) return *reinterpret_cast<const Vector<T, kWidth>*>(at);
  Vector<T, kWidth> repeated;
#pragma unroll
  for (T& value : repeated.values) value = *at;
  return repeated;
}

// Any layout whose innermost size is a multiple of kWidth, which keeps every run aligned.
template <typename T, int kWidth>
__global__ void BroadcastKernel(const T* a, const T* b, void* out, const BroadcastLayout layout) {
  gpu::PdlBegin();
  for (int64_t run = gpu::GlobalThread(); run < layout.elements / kWidth;
       run += gpu::GridThreads()) {
    const BroadcastLayout::Offsets at = layout.Locate(run * kWidth);
    const auto left = LoadRun<kWidth>(a + at.a, layout.axes[0].stride.a);
    const auto right = LoadRun<kWidth>(b + at.b, layout.axes[0].stride.b);
    const bool converts = layout.out_dtype != layout.dtype;
    Vector<T, kWidth> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float value = Add(left.values[i], right.values[i]);
      result.values[i] = gpu::FromFloat<T>(value);
      if (converts) gpu::StoreFloat(out, layout.out_dtype, run * kWidth + i, value);
    }
    if (!converts) static_cast<Vector<T, kWidth>*>(out)[run] = result;
  }
}

struct BlockShape {
  int threads;
  int vectors;  // 1 or 2 for each thread, on tensors of one shape.

  std::string name() const { return StrCat(threads, "x", vectors); }
};

// The first is the default. On an H100 they lie within 1% of each other.
constexpr std::array<BlockShape, 3> kBlockShapes = {{{256, 1}, {1024, 1}, {128, 2}}};

template <typename T>
Status LaunchAdd(const BroadcastLayout& layout, BlockShape shape, bool pdl,
                 const LaunchArgs& args) {
  constexpr int kWidth = Vector<T>::kSize;
  const auto* a = static_cast<const T*>(args.inputs[0]);
  const auto* b = static_cast<const T*>(args.inputs[1]);
  if (layout.same_shape() && layout.out_dtype == layout.dtype) {
    auto* kernel = shape.vectors == 1 ? FlatKernel<T, 1> : FlatKernel<T, 2>;
    const int64_t blocks = CeilDiv(layout.elements, shape.threads * shape.vectors * kWidth);
    return gpu::Launch(kernel, gpu::WithPdl({blocks, shape.threads}, pdl), args.stream, a, b,
                       static_cast<T*>(args.outputs[0]), layout.elements);
  }
  const bool wide = layout.axes[0].size % kWidth == 0;
  return gpu::Launch(
      wide ? BroadcastKernel<T, kWidth> : BroadcastKernel<T, 1>,
      gpu::WithPdl(gpu::StridingGrid(layout.elements / (wide ? kWidth : 1), shape.threads), pdl),
      args.stream, a, b, args.outputs[0], layout);
}

std::vector<std::string> ConfigNames() {
  std::vector<std::string> names;
  for (const auto& shape : kBlockShapes) names.push_back(shape.name());
  return names;
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  if (IsExact(problem)) return PlanExactOnGpu(problem, device);
  const bool pdl = gpu::SupportsPdl(device);
  BlockShape shape = kBlockShapes[0];
  for (const auto& other : kBlockShapes) {
    if (!options.config.empty() && other.name() == options.config) shape = other;
  }
  return Plan{.config = shape.name(),
              .estimated_seconds = EstimateSeconds(problem.cost, device, 0.002),
              .launch = [layout = BroadcastLayoutOf(problem), shape, pdl](const LaunchArgs& args) {
                return gpu::DispatchFloat(layout.dtype, [&]<typename T>() {
                  return LaunchAdd<T>(layout, shape, pdl, args);
                });
              }};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "add", "16-byte loads and stores wherever the innermost size allows, for any GPU.",
    PlanPortable, ConfigNames());

}  // namespace
}  // namespace kernelserve::elementwise::add
