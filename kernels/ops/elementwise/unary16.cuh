// A function of one 16-bit tensor, into the same dtype. There are twice as many values to a byte as
// in f32, so the general kernel's choices and the library's slower functions would limit the rate.
#pragma once

#include <type_traits>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/fast_gelu.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/ops/elementwise/functions.h"

namespace kernelserve::elementwise::unary16 {

inline constexpr int kThreads = 256;

inline bool Suits(const Pointwise& p) {
  const BroadcastLayout& layout = p.layout;
  return p.b_source == Pointwise::SourceOfB::kNone && layout.dtype == layout.out_dtype &&
         (layout.dtype == DType::kF16 || layout.dtype == DType::kBF16);
}

// value · sigmoid(x)
__device__ inline float Gated(float value, float x) { return __fdividef(value, 1 + __expf(-x)); }

// WithUnaryFunction, with cheaper forms. Rounding to T hides their error, but for vanishing
// results.
template <typename T, typename Run>
__device__ void WithFastFunction(Function function, Bounds bounds, const Run& run) {
  switch (function) {
    case Function::kSigmoid:
      return run([](float x) { return Gated(1, x); });
    case Function::kSilu:
      return run([](float x) { return Gated(x, x); });
    case Function::kGeluTanh:
      return run([](float x) { return Gated(x, 2 * GeluTanhArgument(x)); });
    case Function::kGelu:
      return run([](float x) { return gpu::QuickGelu(x, [](float y) { return exp2f(y); }); });
    case Function::kLog:
      // Near 1 the error is absolute, and only bf16 has no values so near that this would show.
      return run([](float x) { return std::is_same_v<T, gpu::BFloat16> ? __logf(x) : logf(x); });
    default:
      return WithUnaryFunction(function, bounds, run);
  }
}

// Each thread takes one run: with two or four, the slower functions fall behind.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    UnaryKernel(Function function, Bounds bounds, int64_t elements, const void* x, void* out) {
  gpu::PdlBegin();
  constexpr DType kDType = gpu::kDTypeOf<T>;
  const int64_t first = gpu::GlobalThread() * gpu::kPack;
  const int count = gpu::PackCount(elements - first);
  gpu::Pack pack = gpu::LoadPack(x, kDType, first, count);
  WithFastFunction<T>(function, bounds, [&](auto unary) {
#pragma unroll
    for (float& value : pack.values) value = unary(value);
  });
  gpu::StorePack(out, kDType, first, count, pack);
}

inline Status Launch(const Pointwise& p, bool pdl, const LaunchArgs& args) {
  const int64_t elements = p.layout.elements;
  const auto kernel =
      p.layout.dtype == DType::kF16 ? UnaryKernel<gpu::Half> : UnaryKernel<gpu::BFloat16>;
  return gpu::Launch(kernel,
                     gpu::WithPdl({CeilDiv(elements, kThreads * gpu::kPack), kThreads}, pdl),
                     args.stream, p.function, p.bounds, elements, args.inputs[0], args.outputs[0]);
}

}  // namespace kernelserve::elementwise::unary16
