// Arithmetic on rows of floats, in the widest vectors that the CPU has. Rows must not overlap.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/lib/gate.h"
#include "kernelserve/convert.h"

namespace kernelserve::row_math {

using Row = std::span<float>;

inline void Load(const void* data, DType dtype, int64_t first, Row row) {
  ToFloats(data, dtype, first, std::ssize(row), row.data());
}
inline void Store(std::span<const float> row, void* data, DType dtype, int64_t first) {
  FromFloats(row.data(), std::ssize(row), data, dtype, first);
}

// row = row * scale + offset. Adding -0 changes no value.
void Affine(Row row, float scale, float offset = -0.0F);
// row += weight * other.
void Add(Row row, const float* other, float weight = 1);
// row += other².
void AddSquares(Row row, const float* other);
void MultiplyBy(Row row, const float* other);
void Sigmoid(Row row);
// row = cap * tanh(row / cap).
void SoftCap(Row row, float cap);
// gates = Gated(kind, gates, ups).
void ApplyGate(Gate kind, Row gates, const float* ups);
void FillWhereZero(Row row, const float* mask, float value);

// The least magnitude other than 0 in a matrix of 16-bit floats, as its bits; 0x8000 if there is
// none.
uint16_t LeastNonZeroBits(const uint16_t* data, int64_t rows, int64_t columns, int64_t stride);

// Subtracts the mean, and returns the variance.
double Center(Row row);

// The largest of `floor` and the values that are not NaN.
float Max(Row row, float floor);
// row = exp(row - shift), for a shift of at least the largest value. Returns the sum. Results
// below e^-80 become zero: they change no sum, and subnormals make a product many times slower.
float ExpAndSum(Row row, float shift);

}  // namespace kernelserve::row_math
