// The f32 matrix product behind every CPU kernel.
#pragma once

#include <cstdint>

namespace kernelserve {

// A factor of a product. Its element (i, j) is data[i * stride + j], or data[j * stride + i]
// when it is transposed.
template <typename Element>
struct MatrixViewOf {
  const Element* data = nullptr;
  int64_t stride = 0;
  bool transposed = false;
};
using MatrixView = MatrixViewOf<float>;

template <typename Element>
struct MatrixProductOf {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  MatrixViewOf<Element> a;  // [m,k]
  MatrixViewOf<Element> b;  // [k,n]
  float* out = nullptr;     // [m,n]
  int64_t out_stride = 0;
  bool accumulate = false;  // Adds to `out`. Otherwise `out` may hold anything, even NaN.
};
using MatrixProduct = MatrixProductOf<float>;

// out = a·b, for any sizes, on the calling thread alone: the bits depend on the operands and
// never on the load. Call it from the tasks of ParallelFor, one tile each.
void Multiply(const MatrixProduct& product);

}  // namespace kernelserve
