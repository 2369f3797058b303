// gemm: out = activation(alpha·a·b + beta·c)·(1 + y), as its kernels see it.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/core/arith.h"
#include "kernels/core/op.h"
#include "kernels/lib/quantized/gemm.h"
#include "kernels/lib/quantized/schema.h"

namespace kernelserve::gemm {

enum Input : uint8_t { kA, kB, kC, kCIndex, kY, kBScale };

// ErrorWord::code. The position is the batch, and the value its entry of c_index.
inline constexpr uint32_t kBadCIndex = 1;

enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu };

inline constexpr int kMaxBatchRank = kMaxRank - 2;

// Where a batch of matrices lies in an input, in elements. Rows and columns are those of the
// formula, after any transpose. The stride of a broadcast axis is 0.
struct Strides {
  std::array<int64_t, kMaxBatchRank> batch = {};
  int64_t row = 0;
  int64_t column = 0;
};

// Plain data, which device code can take by value. The output is dense [batch,m,n].
struct Params {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;

  // Batch axes are merged where every input allows it. With batch_rank 1, the usual case, batch
  // i of an input starts at i * Strides::batch[0].
  int batch_rank = 1;
  std::array<int64_t, kMaxBatchRank> batch_shape = {1};
  Strides a;
  Strides b;
  Strides c;  // With c_index its batch strides are 0, and c_entry_stride applies instead.
  Strides y;
  int64_t c_entries = 0;  // An entry of c_index must be in [0, c_entries).
  int64_t c_entry_stride = 0;

  DType dtype = DType::kF32;  // Of a and b.
  DType out_dtype = DType::kF32;
  DType c_dtype = DType::kF32;
  DType y_dtype = DType::kF32;
  DType index_dtype = DType::kI32;

  float alpha = 1;
  float beta = 1;
  Activation activation = Activation::kNone;
  bool trans_a = false;
  bool trans_b = false;
  bool allow_tf32 = false;
  bool has_c = false;        // False when beta is 0: c is then not read, as in PyTorch.
  bool has_c_index = false;  // Its entries are checked even when c is not read.
  bool has_y = false;

  KS_HOST_DEVICE bool empty() const { return batch == 0 || m == 0 || n == 0; }

  // The first element of one batch's matrix.
  KS_HOST_DEVICE int64_t BatchOffset(const Strides& strides, int64_t index) const {
    int64_t offset = 0;
    // A fixed trip count keeps the arrays in a GPU's constant memory.
    for (int axis = kMaxBatchRank - 1; axis > 0; --axis) {
      if (axis >= batch_rank) continue;
      offset += index % batch_shape[axis] * strides.batch[axis];
      index /= batch_shape[axis];
    }
    return offset + index * strides.batch[0];
  }
};

// Params describe b as floating. A kernel must decline b_scale, or go by QuantizedOf.
Params ParamsOf(const Problem& problem);
quantized::Gemm QuantizedOf(const Problem& problem);

// The same problem with its batch folded into m, where one `b` serves rows that lie evenly in
// every other input, as in a linear layer on [B,S,K]. Otherwise `params` unchanged.
Params FoldBatchIntoRows(Params params);

}  // namespace kernelserve::gemm
