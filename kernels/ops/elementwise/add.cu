// add on any GPU. For tensors of one shape and dtype it is compiled for each dtype, unlike the
// other elementwise operators, and has a choice of block shapes.
#include <array>
#include <string>
#include <vector>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/elementwise/exact.h"
#include "kernels/ops/elementwise/gpu.h"

namespace kernelserve::elementwise::add {
namespace {

using gpu::Vector;

template <typename T>
__device__ float Add(T a, T b) {
  return gpu::ToFloat(a) + gpu::ToFloat(b);
}

// A thread loads all its 16-byte vectors before it stores any.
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

struct BlockShape {
  int threads;
  int vectors;  // 1 or 2 for each thread.

  std::string name() const { return StrCat(threads, "x", vectors); }
};

// The first is the default. On an H100 they lie within 1% of each other.
constexpr std::array<BlockShape, 3> kBlockShapes = {{{256, 1}, {1024, 1}, {128, 2}}};

template <typename T>
Status LaunchAdd(int64_t elements, BlockShape shape, bool pdl, const LaunchArgs& args) {
  const int64_t blocks = CeilDiv(elements, shape.threads * shape.vectors * Vector<T>::kSize);
  return gpu::Launch(shape.vectors == 1 ? FlatKernel<T, 1> : FlatKernel<T, 2>,
                     gpu::WithPdl({blocks, shape.threads}, pdl), args.stream,
                     static_cast<const T*>(args.inputs[0]), static_cast<const T*>(args.inputs[1]),
                     static_cast<T*>(args.outputs[0]), elements);
}

std::vector<std::string> ConfigNames() {
  std::vector<std::string> names;
  for (const auto& shape : kBlockShapes) names.push_back(shape.name());
  return names;
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  if (IsExact(problem)) return PlanExactOnGpu(problem, device);
  const BroadcastLayout layout = BroadcastLayoutOf(problem);
  if (!layout.same_shape() || layout.out_dtype != layout.dtype) {
    return PlanPointwiseOnGpu(problem, device);
  }
  const bool pdl = gpu::SupportsPdl(device);
  BlockShape shape = kBlockShapes[0];
  for (const auto& other : kBlockShapes) {
    if (!options.config.empty() && other.name() == options.config) shape = other;
  }
  return Plan{.config = shape.name(),
              .estimated_seconds = EstimateSeconds(problem.cost, device, 0.002),
              .launch = [layout, shape, pdl](const LaunchArgs& args) {
                return gpu::DispatchFloat(layout.dtype, [&]<typename T>() {
                  return LaunchAdd<T>(layout.elements, shape, pdl, args);
                });
              }};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "add", "16-byte loads and stores wherever the innermost size allows, for any GPU.",
    PlanPortable, ConfigNames());

}  // namespace
}  // namespace kernelserve::elementwise::add
