#include "kernels/lib/cpu/row_math.h"

#include <cmath>
#include <utility>

#include "kernels/lib/cpu/vector_math.h"

namespace kernelserve::row_math {
namespace {

constexpr float kLeastExponent = -80;

// e^x for x up to 0, within two units in the last place, and 0 below kLeastExponent. NaN stays NaN.
inline float ExpOfNegative(float x) {
  const vector_math::SplitExp e(x);
  return x < kLeastExponent ? 0 : e.series * vector_math::PowerOfTwo(e.n);
}

// row[i] = update(row[i], i).
template <typename Update>
void UpdateEach(Row row, Update update) {
#pragma omp simd
  for (size_t i = 0; i < row.size(); ++i) row[i] = update(row[i], i);
}

}  // namespace

KS_WIDE void Affine(Row row, float scale, float offset) {
  UpdateEach(row, [=](float x, size_t /*i*/) { return x * scale + offset; });
}

KS_WIDE void Add(Row row, const float* other, float weight) {
  UpdateEach(row, [=](float x, size_t i) { return x + weight * other[i]; });
}

KS_WIDE void AddSquares(Row row, const float* other) {
  UpdateEach(row, [=](float x, size_t i) { return x + other[i] * other[i]; });
}

KS_WIDE void MultiplyBy(Row row, const float* other) {
  UpdateEach(row, [=](float x, size_t i) { return x * other[i]; });
}

KS_WIDE void Sigmoid(Row row) {
  UpdateEach(row, [](float x, size_t /*i*/) {
    const float small = ExpOfNegative(-std::abs(x));
    return (x < 0 ? small : 1) / (1 + small);
  });
}

KS_WIDE void SoftCap(Row row, float cap) {
  UpdateEach(row, [=](float x, size_t /*i*/) { return cap * tanhf(x / cap); });
}

KS_WIDE void ApplyGate(Gate kind, Row gates, const float* ups) {
  // A constant `kind` leaves no branch in the loop.
  const auto apply = [&](Gate constant) {
    UpdateEach(gates, [=](float x, size_t i) { return Gated(constant, x, ups[i]); });
  };
  if (kind == Gate::kSilu) return apply(Gate::kSilu);
  if (kind == Gate::kGelu) return apply(Gate::kGelu);
  apply(Gate::kGeluTanh);
}

KS_WIDE void FillWhereZero(Row row, const float* mask, float value) {
  UpdateEach(row, [=](float x, size_t i) { return mask[i] == 0 ? value : x; });
}

KS_WIDE uint16_t LeastNonZeroBits(const uint16_t* data, int64_t rows, int64_t columns,
                                  int64_t stride) {
  if (stride == columns) columns *= std::exchange(rows, 1);
  uint16_t least = 0x7fff;  // Less one, which turns 0 into the greatest.
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const auto less_one = static_cast<uint16_t>((data[i * stride + j] - 1) & 0x7fff);
      least = less_one < least ? less_one : least;
    }
  }
  return least + 1;
}

KS_WIDE double Center(Row row) {
  const auto width = static_cast<double>(row.size());
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < row.size(); ++i) sum += row[i];
  const auto mean = static_cast<float>(sum / width);
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (size_t i = 0; i < row.size(); ++i) {
    row[i] -= mean;
    squares += double{row[i]} * row[i];
  }
  return squares / width;
}

KS_WIDE float Max(Row row, float floor) {
#pragma omp simd reduction(max : floor)
  for (size_t i = 0; i < row.size(); ++i) floor = row[i] > floor ? row[i] : floor;
  return floor;
}

KS_WIDE float ExpAndSum(Row row, float shift) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < row.size(); ++i) {
    row[i] = ExpOfNegative(row[i] - shift);
    sum += row[i];
  }
  return sum;
}

}  // namespace kernelserve::row_math
