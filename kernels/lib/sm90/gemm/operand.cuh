// The operands of a GEMM in global memory, and making them fit for TMA.
#pragma once

#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::sm90::gemm {

// A dense stack of matrices, each `rows` by k, stored as lines along `major`.
struct OperandLayout {
  Major major = Major::kK;
  int64_t rows = 0;
  int64_t k = 0;
  int64_t matrices = 1;
  int element_bytes = 2;
  bool transposes = false;  // Of f32 values that are given MN-major, and become K-major in a copy.

  int64_t length() const { return major == Major::kK ? k : rows; }
  int64_t lines() const { return major == Major::kK ? rows : k; }

  // TMA needs lines that start at multiples of 16 bytes. Others are copied apart first, and long
  // ones then start on a cache line.
  int64_t pitch() const {
    const int64_t bytes = length() * element_bytes;
    return bytes % 16 == 0 ? length() : RoundUp(bytes, bytes > 512 ? 128 : 16) / element_bytes;
  }
  int64_t repacked_bytes() const {
    return pitch() == length() && !transposes ? 0 : matrices * lines() * pitch() * element_bytes;
  }
};

// Returns where the operand lies with layout.pitch(): at `data` if it already does, or else in
// `scratch`, once the copy that this enqueues has run.
Result<const void*> Repacked(const void* data, const OperandLayout& layout, void* scratch,
                             Stream* stream);

}  // namespace kernelserve::sm90::gemm
