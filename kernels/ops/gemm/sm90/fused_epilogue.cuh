// gemm's alpha, c, activation and y, applied to the sums in their registers.
#pragma once

#include <cstdint>
#include <utility>

#include "kernels/ops/gemm/epilogue.cuh"
#include "kernels/ops/gemm/sm90/patch.cuh"

namespace kernelserve::sm90::matmul {

struct FusedEpilogue {
  bool active;
  gemm::Params params;  // With the strides of c and y along a tile's rows and columns.
  gemm::Pointers pointers;

  static FusedEpilogue For(gemm::Params params, const LaunchArgs& args, bool swapped) {
    if (swapped) {
      std::swap(params.c.row, params.c.column);
      std::swap(params.y.row, params.y.column);
    }
    const bool active = params.alpha != 1 || params.has_c || params.has_y ||
                        params.activation != gemm::Activation::kNone;
    return {active, params, gemm::PointersOf(args)};
  }

  __device__ __forceinline__ void Apply(Sums& sums, const Patch& patch) const {
    if (!active || patch.columns == 0) return;
    const gemm::EpilogueOffsets offsets = gemm::OffsetsOf(params, pointers, patch.matrix);
    ForEachSquare(sums, patch, [&](SquareSums& x, const Patch& mine) {
      SquareSums other;
#pragma unroll
      for (float& value : x) value *= params.alpha;
      if (offsets.c >= 0) {
        Gather(other, pointers.c, params.c_dtype, params.c, offsets.c, mine);
#pragma unroll
        for (int i = 0; i < kSquareSums; ++i) x[i] += params.beta * other[i];
      }
      Activate(x);
      if (params.has_y) {
        Gather(other, pointers.y, params.y_dtype, params.y, offsets.y, mine);
#pragma unroll
        for (int i = 0; i < kSquareSums; ++i) x[i] *= 1 + other[i];
      }
    });
  }

 private:
  template <gemm::Activation kActivation>
  __device__ __forceinline__ void ActivateIf(SquareSums& x) const {
    if (params.activation != kActivation) return;
#pragma unroll
    for (float& value : x) value = gemm::Activate(kActivation, value);
  }

  __device__ __forceinline__ void Activate(SquareSums& x) const {
    using enum gemm::Activation;
    ActivateIf<kRelu>(x);
    ActivateIf<kGelu>(x);
    ActivateIf<kGeluTanh>(x);
    ActivateIf<kSilu>(x);
  }

  // All loads are issued before any is used.
  __device__ __forceinline__ static void Gather(SquareSums& values, const void* data, DType dtype,
                                                const gemm::Strides& strides, int64_t offset,
                                                const Patch& mine) {
    offset += mine.row * strides.row + mine.column * strides.column;
    const auto load = [&]<typename Bits>(const Bits* first) {
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        const Bits* at =
            first + Patch::RowOf(i) * strides.row + Patch::ColumnOf(i) * strides.column;
        values[i] = __uint_as_float(mine.Holds(i) ? __ldg(at) : 0);
      }
    };
    if (dtype == DType::kF32) return load(static_cast<const uint32_t*>(data) + offset);
    load(static_cast<const uint16_t*>(data) + offset);
#pragma unroll
    for (float& value : values) {
      const uint32_t bits = __float_as_uint(value);
      value = dtype == DType::kF16 ? gpu::Unpack2<gpu::Half>(bits).x
                                   : gpu::Unpack2<gpu::BFloat16>(bits).x;
    }
  }
};

}  // namespace kernelserve::sm90::matmul
