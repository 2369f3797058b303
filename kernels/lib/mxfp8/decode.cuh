// Reading MXFP8 values on the GPU.
#pragma once

#include <cstdint>

#include "kernels/lib/mxfp8/format.h"
#include "kernels/lib/simt/tile_loaders.cuh"

namespace kernelserve::mxfp8 {

// Four elements, the first in the lowest byte, times `scale`.
__device__ inline gpu::Vector<float, 4> DecodeElements(uint32_t elements, float scale) {
  const float2 low = gpu::UnpackE4M3(static_cast<uint16_t>(elements));
  const float2 high = gpu::UnpackE4M3(static_cast<uint16_t>(elements >> 16));
  return {{low.x * scale, low.y * scale, high.x * scale, high.y * scale}};
}

// An operand as the request gave it.
struct InputOperand {
  Layout layout;
  const void* values;
  const void* scales;          // Null for floating values,
  DType dtype = DType::kBF16;  // which have this dtype.

  // Four values from `l` on, times kHeadroom if they are MXFP8.
  __device__ gpu::Vector<float, 4> Load(int64_t matrix, int64_t row, int64_t l) const {
    const int64_t index = ((matrix * layout.rows + row) * layout.k + l) / 4;
    if (scales != nullptr) {
      const int64_t scale = layout.RowOffset(matrix, row) + layout.ColumnOffset(l / kBlock);
      return DecodeElements(static_cast<const uint32_t*>(values)[index],
                            ScaleValue(static_cast<const uint8_t*>(scales)[scale]) * kHeadroom);
    }
    return gpu::LoadQuad(values, dtype, index);
  }
};

// The slow way to one result of a GEMM, in f64, whose range holds the product of any two values.
// The fast ways give NaN or Inf wherever a value does not fit, so only such results need it.
struct ExactGemm {
  // Of one multiplication, on a busy multiprocessor.
  static constexpr double kStepSeconds = 3e-10;

  InputOperand x;
  InputOperand w;

  // Over k from `begin` to `end`.
  template <typename Index>
  __device__ float Dot(Index x_row, Index matrix, Index w_row, Index begin, Index end) const {
    double sum = 0;
#pragma unroll 1
    for (Index l = begin; l < end && !isnan(sum); l += 4) {
      const auto a = x.Load(0, x_row, l);
      const auto b = w.Load(matrix, w_row, l);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += double{a.values[i]} * b.values[i];
    }
    constexpr double kUndo = 1 / kHeadroom;
    return static_cast<float>(sum * (x.scales == nullptr ? kUndo : kUndo * kUndo));
  }
};

}  // namespace kernelserve::mxfp8
