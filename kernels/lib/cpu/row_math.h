// Arithmetic on rows of floats, in the widest vectors that the CPU has. Rows must not overlap.
#pragma once

#include <cstdint>
#include <span>

#include "kernelserve/dtype.h"

namespace kernelserve::row_math {

using Row = std::span<float>;

// As ToFloats and FromFloats, for f32, f16 and bf16 arrays that are aligned to their elements.
void Load(const void* data, DType dtype, int64_t first, Row row);
void Store(std::span<const float> row, void* data, DType dtype, int64_t first);

// row = row * scale + offset. Adding -0 changes no value.
void Affine(Row row, float scale, float offset = -0.0F);
// row += weight * other.
void Add(Row row, const float* other, float weight = 1);
// row += other².
void AddSquares(Row row, const float* other);
void MultiplyBy(Row row, const float* other);
void Sigmoid(Row row);

// Subtracts the mean, and returns the variance.
double Center(Row row);

// The largest of `floor` and the values that are not NaN.
float Max(Row row, float floor);
// row = exp(row - shift), for a shift of at least the largest value. Returns the sum. Results
// below e^-80 become zero: they change no sum, and subnormals make a product many times slower.
float ExpAndSum(Row row, float shift);

}  // namespace kernelserve::row_math
