// The three kinds of step from which the CPU and the portable GPU kernel build the operator. Each
// back end implements them, and Pipeline puts them in order. All sums and intermediates are f32.
#pragma once

#include <cstdint>

#include "kernels/core/arith.h"
#include "kernelserve/dtype.h"

namespace kernelserve::trimul {

struct Array {
  const void* data = nullptr;  // Null for an absent input.
  DType dtype = DType::kF32;
};

// Some of x's pairs in the order of a [batches,lines,length] block, which may be transposed.
struct Window {
  int64_t origin = 0;
  int64_t batches = 0;
  int64_t lines = 0;
  int64_t length = 0;
  int64_t n = 0;
  bool transposed = false;

  KS_HOST_DEVICE int64_t size() const { return batches * lines * length; }

  KS_HOST_DEVICE int64_t Pair(int64_t position) const {
    const int64_t along = position % length;
    const int64_t line = position / length % lines;
    const int64_t batch = position / length / lines;
    return origin + batch * n * n + (transposed ? along * n + line : line * n + along);
  }
};

struct Norm {
  Array weight;
  Array bias;
  int64_t width = 0;
  float eps = 0;
};

// Gathers `count` pairs of a window, from position `first`, and normalises them.
struct GatherStep {
  Array x;
  Array mask;
  Norm norm;
  Window window;
  int64_t first = 0;
  int64_t count = 0;
  float* z = nullptr;        // [count,D]
  float* masks = nullptr;    // [count]; 1 without a mask.
  int64_t* pairs = nullptr;  // [count]: where each came from.
};

// Value l of line i of batch b is element first + b * batch + i * line + l * depth.
struct Operand {
  Array array;
  int64_t first = 0;
  int64_t line = 0;
  int64_t depth = 1;
  int64_t batch = 0;

  KS_HOST_DEVICE int64_t Start(int64_t b, int64_t i) const { return first + b * batch + i * line; }
};

// out[b,i,j] = finish(sum over l of a[b,i,l] * b[b,j,l]), where `finish` applies the optional
// fields in their order.
struct GemmStep {
  Operand a;
  Operand b;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batches = 1;

  Array row_bias = {};     // [m]
  Array column_bias = {};  // [n]
  bool sigmoid = false;
  const float* gate = nullptr;          // Multiplies; [m,n].
  const float* column_scale = nullptr;  // [n]
  Array residual = {};                  // Added; laid out like `out`.

  void* out = nullptr;
  DType out_dtype = DType::kF32;
  int64_t out_first = 0;
  int64_t out_stride = 0;
  const int64_t* out_rows = nullptr;  // [m]: scatters the rows.

  KS_HOST_DEVICE int64_t RowStart(int64_t batch, int64_t row) const {
    return out_first + (out_rows != nullptr ? out_rows[row] : batch * m + row) * out_stride;
  }
};

// Normalises each of `count` columns of an [H,·] array in place, then gates it.
struct NormalizeStep {
  float* sums = nullptr;
  int64_t stride = 0;
  int64_t count = 0;
  Norm norm;
  const float* gate = nullptr;  // [H,count], or null.
};

// For a back end that takes a window's pairs through several layers in one step.
struct FusedStep {
  Window window;
  int64_t chunk = 0;
  float* z = nullptr;  // Room for [chunk,D].
};

// Fills `out`, [H,window.size()], with one side's gated and masked projections.
struct ProjectStep : FusedStep {
  int weight = 0;  // The inputs that hold that side's layers.
  int gate_weight = 0;
  void* out = nullptr;
};

// From the window's sums, [H,window.size()], to the output.
struct FinishStep : FusedStep {
  const float* sums = nullptr;
  float* normalized = nullptr;  // Room for [chunk,H].
};

}  // namespace kernelserve::trimul
